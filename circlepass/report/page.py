"""A report's data as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from circlepass.validate.labels import TopOne

Data = dict[str, Any]

BOX_WIDTH, BOX_HEIGHT, GAP = 168, 36, 16
MAX_LABEL = 24
QUIET_DB = 60  # a layer with less noise than this has the shortest bar
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class Markup(str):
    """Text that is HTML already. `tag` escapes any other, so a model's names stay text."""


def tag(name: str, /, *content: object, **attributes: object) -> Markup:
    """`class_` stands for class, and other underscores for hyphens."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
    )
    inner = "".join(c if isinstance(c, Markup) else html.escape(str(c)) for c in content)
    return Markup(f"<{name}{pairs}>" if name == "meta" else f"<{name}{pairs}>{inner}</{name}>")


def page(data: Data) -> str:
    name = Path(data["model"]).name
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"circlepass: {name}"),
        tag("style", Markup(style)),
    )
    body = tag("body", *map(_model, data.get("models", [data])))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _model(data: Data) -> Markup:
    name, verdict = Path(data["model"]).name, data["validation"]
    outcome = f"wrote {data['output']}" if data["output"] else "wrote no model"
    return tag(
        "div",
        tag("h1", name),
        tag("p", f"circlepass {data['circlepass']} {outcome}", class_="quiet"),
        tag("p", verdict["summary"], class_=f"verdict {verdict['status'].split()[0]}"),
        _totals(data["before"], data["after"]),
        _section("Target and options", _options(data)),
        _section("Still refused by the target", _list(data["refusals"])),
        _section("Warnings", _list(data["warnings"])),
        _section("Quantisation", _quantization(data["quantization"]), _top_one(data["top_1"])),
        _section("Notes", _list(data.get("notes", []))),
        _section("Memory", *_memory(data.get("memory"))),
        _section("Operators", _chart(data["before"]["operators"], data["after"]["operators"])),
        _section("Error per output", _errors(verdict["outputs"])),
        _section("Rewrites checked alone", _coverage(verdict["coverage"])),
        _section("What each pass did", *map(_pass, data["passes"])),
        _section("Passes that changed nothing", _idle(data["idle_passes"])),
        _section("Near misses", _near_misses(data["near_misses"])),
    )


def _section(title: str, *content: str) -> str:
    return tag("section", tag("h2", title), *content) if any(content) else ""


def _list(items: Sequence[str]) -> str:
    return tag("ul", *(tag("li", item) for item in items)) if items else ""


def _table(header: Sequence[object], rows: Iterable[Sequence[object]], kind: str = "text") -> str:
    body = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    head = tag("tr", *(tag("th", cell) for cell in header))
    return tag("table", head, *body, class_=kind) if body else ""


def _options(data: Data) -> str:
    given = {"target": data["target"]} | data["options"]
    return _table(
        ["Option", "Setting"], ((k, v) for k, v in given.items() if v not in (None, [], {}))
    )


def _totals(before: Data, after: Data) -> Markup:
    def card(title: str, old: str, new: str) -> Markup:
        return tag("div", tag("span", title, class_="quiet"), tag("strong", f"{old} → {new}"))

    sides = before, after
    return tag(
        "div",
        card("Operators", *(f"{sum(side['operators'].values()):,}" for side in sides)),
        card("Bytes", *(f"{side['bytes']:,}" for side in sides)),
        card("Minimum runtime", *(side["min_runtime"] or "unknown" for side in sides)),
        class_="totals",
    )


def _chart(before: dict[str, int], after: dict[str, int]) -> str:
    counts = {name: (before.get(name, 0), after.get(name, 0)) for name in before | after}
    top = max(map(max, counts.values()), default=1)

    def bar(count: int, kind: str) -> Markup:
        fill = tag("span", class_=kind, style=f"width:{90 * count / top:.2f}%")
        return tag("div", fill, f"{count:,}", class_="bar")

    rows = [
        (name, tag("div", bar(old, "before"), bar(new, "after")))
        for name, (old, new) in sorted(counts.items(), key=lambda item: (-max(item[1]), item[0]))
    ]
    keys = [part for kind in ("before", "after") for part in (tag("span", class_=kind), kind)]
    return _table(["Operator", tag("div", *keys, class_="bar legend")], rows, "chart")


def _quantization(data: Data | None) -> str:
    """A bar is the noise in a layer's result, so the error shows where it enters."""

    def error(snr: float | None) -> str:
        width = 0 if snr is None else 80 * min(max(1 - snr / QUIET_DB, 0.01), 1)
        fill = tag("span", class_="after", style=f"width:{width:.1f}%")
        return tag("div", fill, "" if snr is None else f"{snr:.1f} dB", class_="bar")

    def row(layer: Data) -> tuple[object, ...]:
        name = tag("div", layer["operator"], tag("div", layer["tensor"] or "", class_="quiet"))
        size = f"{layer['bytes_before']:,} → {layer['bytes_after']:,}" * bool(layer["bytes_before"])
        alone = "" if layer["snr_alone"] is None else f"{layer['snr_alone']:.1f} dB"
        return name, f"{layer['precision']} {layer['why_wide']}", size, error(layer["snr"]), alone

    header = ["Layer", "Precision", "Bytes", "Error of its result", "Model if only it is narrow"]
    return _table(header, map(row, data["layers"]), "layers") if data else ""


def _top_one(data: Data | None) -> str:
    return tag("p", TopOne(**data)) if data else ""


def _memory(memory: Data | None) -> list[str]:
    if memory is None:
        return []
    sides = {name: memory[name] for name in ("before", "after")}

    def cell(side: Data, key: str) -> str:
        source = f" ({side['arena_source']})" if key == "arena" else ""
        return "does not load" if side[key] is None else f"{side[key]:,}{source}"

    keys = ("arena", "flash", "multiplications")
    costs = [(key, *(cell(side, key) for side in sides.values())) for key in keys]
    top = max(1, *(max(side["live"], default=0) for side in sides.values()))
    plots = [_live_memory(side, name, top) for name, side in sides.items()]
    return [_table(["", *sides], costs), *plots]


def _live_memory(side: Data, name: str, top: int) -> Markup:
    """A column for each operator, and the tensors of the highest."""
    live = side["live"]
    outline = "".join(f"V{top - size}h1" for size in live)
    shape = tag("path", d=f"M0 {top}{outline}V{top}z", class_=name)
    box = {"viewBox": f"0 0 {max(1, len(live))} {top}", "preserveAspectRatio": "none"}
    peak = f"{max(live, default=0):,} bytes at {side['peak_operator']}"
    rows = [(t["name"] or "(unnamed)", t["type"], f"{t['bytes']:,}") for t in side["peak_tensors"]]
    return tag(
        "article",
        tag("h3", f"Live memory by operator, {name}"),
        tag("svg", shape, **box, class_="plot", role="img"),
        tag("p", f"The peak is {peak}", class_="quiet"),
        _table(["Tensor at the peak", "Type", "Bytes"], rows),
    )


def _errors(outputs: list[Data]) -> str:
    def allowed(output: Data) -> str:
        limit = output["allowed"]
        return "any" if limit is None else f"{limit:.2g} ({output['unit']})" if limit else "0"

    rows = [
        (o["name"], o["summary"], allowed(o), "yes" if o["within_tolerance"] else tag("b", "no"))
        for o in outputs
    ]
    return _table(["Output", "Worst error", "Allowed", "Within it"], rows)


def _coverage(coverage: Data | None) -> str:
    if coverage is None:
        return ""
    rows = [(name, count, "yes") for name, count in coverage["checked"].items()]
    rows += [(g["pass"], g["rewrites"], f"no: {g['reason']}") for g in coverage["unchecked"]]
    worst = f"; worst error {coverage['worst']['summary']}" if coverage["worst"] else ""
    note = tag("p", f"Distinct cases that agreed: {coverage['cases']:,}{worst}", class_="quiet")
    return tag("div", _table(["Pass", "Rewrites", "Checked"], rows), note)


def _idle(passes: list[Data]) -> str:
    return _table(["Pass", "Why"], [(each["name"], each["reason"]) for each in passes])


def _near_misses(misses: list[Data]) -> str:
    groups = defaultdict(list)
    for miss in misses:
        groups[miss["pass"], miss["reason"]].append(miss["operator"])

    def operators(names: list[str]) -> Markup:
        count = f"{len(names):,} operator{'' if len(names) == 1 else 's'}"
        return tag("details", tag("summary", count), _list(names))

    rows = [(name, reason, operators(names)) for (name, reason), names in sorted(groups.items())]
    return _table(["Pass", "Why it declined", "Where"], rows)


def _pass(data: Data) -> Markup:
    count, example = data["rewrites"], data["example"]
    times = tag("span", f" {count:,} rewrite{'' if count == 1 else 's'}", class_="quiet")
    if example is None:
        drawing = tag("p", "It edits the graph as a whole.", class_="quiet")
    else:
        before, after = (_figure(example[side], side) for side in ("before", "after"))
        drawing = tag("div", before, tag("span", "→", class_="arrow"), after, class_="example")
    return tag("article", tag("h3", data["name"], times), drawing)


def _figure(sketch: Data, side: str) -> Markup:
    count = sketch["operators"]
    drawn = sum(not _is_leaf(box) for box in sketch["boxes"])
    caption = f"{side}: {count:,} operator{'' if count == 1 else 's'}"
    caption += f", {drawn} drawn" if drawn < count else ""
    return tag("figure", _drawing(sketch["boxes"], side), tag("figcaption", caption))


def _is_leaf(box: Data) -> bool:
    return box["label"] in ("input", "constant")


def _drawing(boxes: list[Data], side: str) -> Markup:
    places, width, height = _layout(boxes)
    edges = [
        _edge(places[source], place) for box, place in zip(boxes, places) for source in box["reads"]
    ]
    shapes = [
        _box(box, *place, "leaf" if _is_leaf(box) else side) for box, place in zip(boxes, places)
    ]
    return tag("svg", *edges, *shapes, width=width, viewBox=f"0 0 {width} {height}", role="img")


def _layout(boxes: list[Data]) -> tuple[list[tuple[float, float]], int, int]:
    """Each box a row above its highest reader. Returns their centres, and the drawing's size."""
    levels = [0] * len(boxes)
    for _ in boxes:  # a longest path has fewer edges than there are boxes
        for reader, box in enumerate(boxes):
            for source in box["reads"]:
                levels[source] = max(levels[source], levels[reader] + 1)
    rows = Counter(levels)
    across, down = BOX_WIDTH + GAP, BOX_HEIGHT + GAP
    width, height = across * max(rows.values(), default=1) + 2 * GAP, down * len(rows)
    places = [
        (
            width / 2 + across * (levels[:index].count(level) - (rows[level] - 1) / 2),
            height - down * (level + 0.5),
        )
        for index, level in enumerate(levels)
    ]
    return places, width, height


def _edge(start: tuple[float, float], end: tuple[float, float]) -> Markup:
    (x1, y1), (x2, y2) = start, end
    if y2 - y1 > BOX_HEIGHT + GAP:  # go round the rows between
        x1, x2 = x1 + BOX_WIDTH / 2, x2 + BOX_WIDTH / 2
        side = max(x1, x2) + 1.5 * GAP
        return tag("path", d=f"M{x1} {y1}C{side} {y1} {side} {y2} {x2} {y2}")
    return tag("path", d=f"M{x1} {y1 + BOX_HEIGHT / 2}L{x2} {y2 - BOX_HEIGHT / 2}")


def _box(box: Data, x: float, y: float, kind: str) -> Markup:
    def short(text: str) -> str:
        return text if len(text) <= MAX_LABEL else text[: MAX_LABEL - 1] + "…"

    corner = {"x": x - BOX_WIDTH / 2, "y": y - BOX_HEIGHT / 2}
    return tag(
        "g",
        tag("title", f"{box['label']}: {box['type']}"),
        tag("rect", **corner, width=BOX_WIDTH, height=BOX_HEIGHT, rx=6),
        tag("text", short(box["label"]), x=x, y=y - 2),
        tag("text", short(box["type"]), x=x, y=y + 11, class_="type"),
        class_=kind,
    )
