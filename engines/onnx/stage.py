"""One graph of the decoder's pipeline."""

import numpy as np
import onnxruntime as ort

from sightserve.engines.onnx import config
from sightserve.engines.onnx.calls import Call
from sightserve.engines.onnx.config import refusal
from sightserve.engines.onnx.kv import BoundKV
from sightserve.engines.onnx.sessions import Session
from sightserve.engines.onnx.tensors import DeviceTensor, Tensor, to_host


class Stage:
    def __init__(self, session: Session, spec: config.Stage, decoder: config.Decoder) -> None:
        self.session, self.spec = session, spec
        if strays := set(spec.inputs) ^ set(session.inputs):
            raise refusal(f"{session.key}.inputs", f"it and {spec.filename} disagree on '{min(strays)}'")
        if strays := set(spec.outputs) - set(session.outputs):
            raise refusal(f"{session.key}.outputs", f"{spec.filename} has no output '{min(strays)}'")
        if strays := set(spec.output_names_forwarder) - set(spec.outputs):
            raise refusal(
                f"{session.key}.output_names_forwarder", f"'{min(strays)}' is not among the outputs"
            )
        self.kv = {index: pair for index, pair in enumerate(decoder.kv_names()) if pair[0] in spec.inputs}
        for past, present in self.kv.values():
            if present not in spec.outputs:
                raise refusal(
                    f"{session.key}.outputs", f"'{past}' goes in, but '{present}' does not come out"
                )
        kv_names = {name for pair in self.kv.values() for name in pair}
        self.inputs = [name for name in spec.inputs if name not in kv_names]
        self._logits = decoder.outputs.logits
        # Each output's name in the graph, and the name that later stages know it by.
        self.outputs = {
            name: name if name == self._logits else spec.output_names_forwarder.get(name, name)
            for name in spec.outputs
            if name not in kv_names
        }
        self._binding = session.runtime.io_binding()
        self._bound_slots: range | None = None
        self._inputs_in_use: dict[str, ort.OrtValue] = {}  # a binding keeps only their addresses

    def runs_in(self, is_prompt: bool) -> bool:
        return self.spec.run_on_prompt if is_prompt else self.spec.run_on_token_gen

    def run(self, call: Call, tensors: dict[str, Tensor], kv: BoundKV, in_place: bool) -> dict[str, Tensor]:
        """Outputs stay where they were computed. They cross the host only to a stage that is elsewhere."""
        binding, device = self._binding, self.session.device
        for name in self.inputs:
            self._bind_input(name, tensors[name])
        for name in self.outputs:  # bound first, so that they also come out first
            binding.bind_output(name, *(device or ()))
        if not in_place:
            self._run_on_copied_past(call, kv)
        else:
            if call.slots != self._bound_slots:
                for index, (past, present) in self.kv.items():
                    kv.bind(binding, index, past, present, call.slots)
                self._bound_slots = call.slots
            self.session.runtime.run_with_iobinding(binding, self.session.run_options)
        if device:
            binding.synchronize_outputs()  # the next stage has a stream of its own
        results = binding.get_outputs_as_ortvaluevector()
        return {
            stored: DeviceTensor(results[index], device) if device else results[index].numpy()
            for index, stored in enumerate(self.outputs.values())
        }

    def _bind_input(self, name: str, tensor: Tensor) -> None:
        session = self.session
        wanted = session.device, session.inputs[name].type
        if isinstance(tensor, DeviceTensor) and (tensor.device, tensor.type) == wanted:
            self._binding.bind_input(name, *tensor.address)
        else:
            # The runtime copies it to where its reader wants it, which for lengths may be the host.
            value = ort.OrtValue.ortvalue_from_numpy(session.conform(name, to_host(tensor)))
            self._inputs_in_use[name] = value
            self._binding.bind_ortvalue_input(name, value)

    def _run_on_copied_past(self, call: Call, kv: BoundKV) -> None:
        (row,), binding = call.rows, self._binding
        pasts = {
            index: np.ascontiguousarray(kv.arrays[index][row.slot, None, :, : row.start]) for index in self.kv
        }
        for index, (past, present) in self.kv.items():
            binding.bind_cpu_input(past, pasts[index])
            binding.bind_output(present)
        self.session.runtime.run_with_iobinding(binding, self.session.run_options)
        for index, present in zip(self.kv, binding.get_outputs()[len(self.outputs) :], strict=True):
            kv.arrays[index][row.slot, :, row.start : row.end] = present.numpy()[0, :, row.start : row.end]
