"""Drawn receipts with known contents."""

import io
import random

from PIL import Image, ImageDraw, ImageFilter, ImageFont

SHOPS = ["Northgate Foods", "Blue Door Cafe", "Pine Street Pantry", "Old Mill Stores", "Corner Kitchen"]
WARES = ["Oat milk", "Lemons", "Green tea", "Bagels", "Olive oil", "Tomatoes", "Yoghurt", "Almonds"]


def draw_receipt(seed: int) -> tuple[Image.Image, dict[str, str]]:
    """A slip of paper lying askew on a table, and the fields on it."""
    rng = random.Random(seed)
    prices = _prices(rng)
    fields = {
        "store": rng.choice(SHOPS),
        "date": f"{rng.randint(2020, 2026)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
        "total": f"{sum(prices.values()) / 100:.2f}",
    }
    slip = Image.new("RGB", (620, 860), "#fbfaf5")
    pen, font = ImageDraw.Draw(slip), ImageFont.load_default(34)
    pen.text((310, 80), fields["store"], "#222", ImageFont.load_default(54), anchor="mm")
    pen.text((310, 160), f"Date {fields['date']}", "#222", font, anchor="mm")
    lines = [(ware, f"{cents / 100:.2f}") for ware, cents in prices.items()]
    for index, (name, amount) in enumerate([*lines, ("", ""), ("TOTAL", fields["total"])]):
        pen.text((60, 250 + 62 * index), name, "#222", font)
        pen.text((560, 250 + 62 * index), amount, "#222", font, anchor="ra")
    pen.text((310, 790), "Thank you", "#222", font, anchor="mm")

    table = Image.frombytes("L", (24, 250), rng.randbytes(24 * 250)).resize((750, 1000)).convert("RGB")
    photo = Image.blend(Image.new("RGB", table.size, "#7a5c3e"), table, 0.15)
    slip = slip.convert("RGBA").rotate(rng.uniform(-3, 3), Image.Resampling.BICUBIC, expand=True)
    photo.paste(slip, ((photo.width - slip.width) // 2, (photo.height - slip.height) // 2), slip)
    return photo.filter(ImageFilter.GaussianBlur(0.6)), fields


def receipt_items(seed: int) -> list[dict[str, str | float]]:
    return [{"name": ware, "price": cents / 100} for ware, cents in _prices(random.Random(seed)).items()]


def _prices(rng: random.Random) -> dict[str, int]:
    return {ware: rng.randint(120, 1500) for ware in rng.sample(WARES, rng.randint(3, 5))}


def receipt_file(seed: int) -> tuple[bytes, dict[str, str | float]]:
    """The receipt as a JPEG, and its fields as JSON should give them."""
    (photo, fields), buffer = draw_receipt(seed), io.BytesIO()
    photo.save(buffer, "JPEG")
    return buffer.getvalue(), fields | {"total": float(fields["total"])}
