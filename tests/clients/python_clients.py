"""LangChain, instructor, pydantic-ai, LiteLLM and guidellm, given nothing of ours but the address."""

import base64
import datetime
import json
import os
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import instructor
import litellm
import openai
import pytest
from instructor.processing.multimodal import PDF
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from PIL import Image
from pydantic import BaseModel, Field
from pydantic_ai import Agent, BinaryContent, NativeOutput

URL, MODEL = os.environ["OPENAI_BASE_URL"], "smolvlm"
PICTURE = Path(os.environ["RECEIPT"]).read_bytes()
QUESTION = "Give the store, date and total of this receipt as JSON."
ORDER = "Get the current weather in Oslo."
PARTS = [
    {
        "type": "image_url",
        "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(PICTURE).decode()}"},
    },
    {"type": "text", "text": QUESTION},
]
MESSAGES = [{"role": "user", "content": PARTS}]


class Receipt(BaseModel):
    store: str = Field(description="The name of the shop")
    date: datetime.date
    total: Decimal


TRUTH = Receipt(store="Corner Kitchen", date="2020-09-07", total="26.65")


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"Snow in {city}"


@pytest.fixture(params=["chat", "responses"])
def langchain(request):
    return ChatOpenAI(
        model=MODEL, temperature=0, max_tokens=80, use_responses_api=request.param == "responses"
    )


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_extracts(langchain, method):
    chain = langchain.with_structured_output(Receipt, method=method)
    *_, streamed = chain.stream([HumanMessage(PARTS)])
    assert chain.invoke([HumanMessage(PARTS)]) == streamed == TRUTH


def test_langchain_runs_a_tool(langchain):
    weather, messages = tool(get_weather), [HumanMessage(ORDER)]
    model = langchain.bind_tools([weather])
    messages.append(asked := model.invoke(messages))
    messages += [weather.invoke(call) for call in asked.tool_calls]
    assert messages[-1].content == "Snow in Oslo"
    assert "snow" in "".join(chunk.text for chunk in model.stream(messages)).lower()


@pytest.mark.parametrize("mode", ["TOOLS", "JSON_SCHEMA", "RESPONSES_TOOLS"])
def test_instructor_extracts(mode):
    client = instructor.from_openai(openai.OpenAI(), mode=instructor.Mode[mode])
    messages = [{"role": "user", "content": [instructor.Image.from_path(os.environ["RECEIPT"]), QUESTION]}]
    found = client.create(
        model=MODEL, messages=messages, response_model=Receipt, temperature=0, max_retries=1
    )
    assert found.model_dump() == TRUTH.model_dump()


def test_instructor_streams():
    client = instructor.from_openai(openai.OpenAI())
    # When it streams, instructor's strict mode takes no text for a date, from any server.
    options = {"model": MODEL, "messages": MESSAGES, "temperature": 0, "strict": False}
    *_, last = client.create_partial(**options, response_model=Receipt)
    assert last.model_dump() == TRUTH.model_dump()


@pytest.mark.parametrize("provider", ["openai", "openai-chat"])
@pytest.mark.parametrize("output", [Receipt, NativeOutput(Receipt)], ids=["tool", "native"])
def test_pydantic_ai_extracts(provider, output):
    agent = Agent(f"{provider}:{MODEL}", output_type=output, model_settings={"temperature": 0}, retries=0)
    prompt = [BinaryContent(PICTURE, media_type="image/jpeg"), QUESTION]
    assert agent.run_sync(prompt).output == agent.run_stream_sync(prompt).get_output() == TRUTH


@pytest.mark.parametrize("provider", ["openai", "openai-chat"])
def test_pydantic_ai_runs_a_tool(provider):
    agent = Agent(
        f"{provider}:{MODEL}", tools=[get_weather], model_settings={"temperature": 0, "max_tokens": 60}
    )
    result = agent.run_sync(ORDER)
    assert "snow" in result.output.lower() and len(result.all_messages()) == 4


@pytest.fixture(scope="module")
def pdf(tmp_path_factory):
    Image.open(os.environ["RECEIPT"]).save(path := tmp_path_factory.mktemp("pdf") / "receipt.pdf")
    return path


def test_langchain_reads_a_pdf(langchain, pdf):
    data = base64.b64encode(pdf.read_bytes()).decode()
    part = {"type": "file", "base64": data, "mime_type": "application/pdf", "filename": pdf.name}
    assert langchain.with_structured_output(Receipt).invoke([HumanMessage([part, PARTS[1]])]) == TRUTH


@pytest.mark.parametrize("mode", ["TOOLS", "RESPONSES_TOOLS"])
def test_instructor_reads_a_pdf(mode, pdf):
    client = instructor.from_openai(openai.OpenAI(), mode=instructor.Mode[mode])
    messages = [{"role": "user", "content": [PDF.from_path(pdf), QUESTION]}]
    found = client.create(model=MODEL, messages=messages, response_model=Receipt, temperature=0)
    assert found.model_dump() == TRUTH.model_dump()


@pytest.mark.parametrize("provider", ["openai", "openai-chat"])
def test_pydantic_ai_reads_a_pdf(provider, pdf):
    agent = Agent(f"{provider}:{MODEL}", output_type=Receipt, model_settings={"temperature": 0}, retries=0)
    assert (
        agent.run_sync([BinaryContent(pdf.read_bytes(), media_type="application/pdf"), QUESTION]).output
        == TRUTH
    )


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm(provider):
    options = {"model": f"{provider}/{MODEL}", "api_base": URL, "messages": MESSAGES, "temperature": 0}
    reply = litellm.completion(**options, response_format=Receipt)
    assert Receipt.model_validate_json(reply.choices[0].message.content) == TRUTH
    tools = [openai.pydantic_function_tool(Receipt)]
    chunks = list(litellm.completion(**options, tools=tools, tool_choice="required", stream=True))
    (call,) = litellm.stream_chunk_builder(chunks).choices[0].message.tool_calls
    assert Receipt.model_validate_json(call.function.arguments) == TRUTH
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(**options | {"messages": [{"role": "user", "content": "word " * 9000}]})


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_guidellm(tmp_path, route):
    command = [
        *(Path(sys.executable).with_name("guidellm"), "run"),
        *("--backend", f"kind=openai_http,target={URL.removesuffix('/v1')},request_format={route}"),
        *("--data", "kind=synthetic_text,prompt_tokens=64,output_tokens=32"),
        *("--profile", "kind=concurrent,streams=4"),
        *("--constraint", "kind=max_requests,count=12"),
        *("--output", f"kind=json,path={tmp_path}/report.json"),
    ]
    subprocess.run(command, check=True, cwd=tmp_path, timeout=300)
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"] and [r["output_tokens"] for r in requests["successful"]] == [32] * 12
