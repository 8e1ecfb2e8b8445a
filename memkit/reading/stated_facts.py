"""Reads the sizes, the shape and the device that a sentence states, in nobody's wording in particular."""

import re
from collections.abc import Iterator, Sequence

from attrs import evolve

from memkit.model import Allocator, Device, Failure, Tensor, format_size, parse_size
from memkit.plugins._formats import compiled

_QUANTITY = r"""(?i)
    (?<![\d.,_-])(?<![^B]/)(?<!0x)(?P<number>\d{1,3}(?:[,\s]\d{3}){1,6}(?!\d)|\d{1,22}(?:\.\d{1,12})?)
    (?:\s?(?P<unit>[KMGTPE]i?B(?:ytes?)?|(?:kilo|mega|giga|tera)bytes?|[KMGT]i?|bytes?|B|字节))?(?![a-z\d%]|(?<!B)/|/\D|\.\d)
"""
# The words that give a size its role.
_ROLES = r"""(?i)
    (?P<allocated>(?<!to\s)(?<!be\s)allocated|已分配|已经分配)
    |(?P<requested>alloc(?!ator|ations)|request(?!.?id)|requir|need|want|asked|to\s(?:reserve|m?map|commit)|分配|需要|申请|割り当て|выделить)
    |(?P<free>free|have:|(?:,|but)\shave\s$|avail|remain|left|only|可用|空闲|剩余|空き|свободно)
    |(?P<total>total|capacity|总容量|总计)
    |(?P<reserved>reserved|保留)
    |(?P<limit>limit|max(?:imum)?\b|allowed|budget|quota|(?:larger|greater)\sthan|上限)
"""
_BEFORE_A_LATER_ROLE = r"(?i)\)?\s?(?:of\s)?(?:(?:\w+\s)?(?:memory|v?ram)\s)?(?:(?:is|was|are|has|been|already)\s)*"
_STARTS_THE_NEXT = r"(?i)\w*(?:\s(?:\w+\s)?memory)?(?:\s(?:of|is))?\s?(?P<sign>[:=(])?\s?\d"
# As in "7.2 GB of 4 GB used", where the second size is the limit.
_USED_OF = r"(?i)(?:/|\s(?:out\s)?of\s)$"
_USED = r"(?i)\s(?:\w+\s){0,2}used\b"
# As in "needs 2 GB free", where the word after the size does not give its role.
_LABELLED_AS_NEEDED = r"(?i)\b(?:needs?|requires):?\s$"
_SIZE_OF_A_BUFFER = r"(?i)(?<!batch.)(?<!block.)(?<!page.)(?<!memory.)(?:size|bytes)(?:\sof)?\W{1,3}$"
_JUST_BEFORE_A_BARE_NUMBER = r"""(?i)
    (?:bytes|size|requested|required|needed|available|free|limit|memory|alloc\w*)(?:\sof)?\W{1,3}$
"""
_COUNTS_SOMETHING_ELSE = r"(?i)\s?(?:x\s?\d|(?:\w+\s)?(?:token|block|element|page|item|row|object|slot|entr|sample))"
# A smaller number without a unit is more likely an error code or a count.
_SMALLEST_BARE_SIZE = 1024
_FARTHEST_ROLE = 60

_MEMORIES = r"""(?i)
    (?P<pinned>pinned|page-locked|(?:cuda|hip|cuMem)(?:HostAlloc|MallocHost|HostMalloc))
    |(?P<shared>/dev/shm|\bshm\b|shared\smemory)
    |(?P<device>gpu|cuda|cuMem|vram|\bhip|rocm|vulkan|\bvk|metal|\bmps\b|hbm|\b[tnx]pu|opencl|\bcl_|directml|d3d|tensorrt
    |\[trt\]|\brmm\b|dev(?:ice)?[\s_]?mem|[io]n\sdevice|device\W{1,2}(?:id|\d)|\bdml|video\smem|graphics|graphic\smem|显存)
    |(?P<host>host[\s_]?(?:mem|alloc)|on\s(?:the\s)?host|(?:system|physical|virtual|main)\smem|\bram\b|\bcpu|heap|java|jvm
    |(?<![a-z])(?:[mc]|re)alloc\b|mmap|\bfork|cgroup|container|enomem|errno\W{1,2}12|os\serror\s12|vector\sof\ssize|runtime:\s|kill
    |cannot\sallocate\smemory\b(?!\s\w)|bad[_\s]alloc|(?<![a-z])MemoryError)
"""
_DEVICE_KINDS = r"(?i)\b(?P<kind>[tnx]pu|mps)|(?P<mps>metal)|(?P<gpu>gpu|cuda|vram|\bhip|rocm|vulkan|显存)"
_DEVICE_INDEX = r"""(?i)
    \b(?:(?:[gtnx]pu|device|dev|card)(?:[\s_]id)?[\s:#=]{0,2}|cuda:?)(\d{1,2})(?![\w%]|\.\d|\s?[KMGT]i?B)
"""
_SHAPE = r"(?i)shape\W{0,3}[\[(](\d{1,12}(?:\s?[,x]\s?\d{1,12}){0,15}),?[\])]"
_DTYPE = r"\b(?:b?float(?:16|32|64)|u?int(?:8|16|32|64))\b"


def with_stated_facts(failure: Failure, lead: str, lines: Sequence[str], above: str) -> Failure:
    """Add what a message states to a failure without figures.

    ``lead`` is what stands before the first of the ``lines``, and ``above`` is the text that leads up to it.
    """
    text = lead + "\n".join(_of_one_message(lines))
    sizes = dict(reversed(list(_sizes(text))))  # the first of each role counts
    memory = failure.memory or _memory(text) or _device_nearby([above, *lines])
    requested = sizes.get("requested") or sizes.get("buffer")  # 0 is what is left of a size that was rounded down
    failure = evolve(failure, memory=memory, requested_bytes=requested, tensor=failure.tensor or _tensor(text))  # type: ignore[arg-type]
    if memory in ("host", "pinned", "shared"):
        notes = (f"{format_size(sizes['free'])} was available.",) if "free" in sizes else ()
        pool = Allocator(limit_bytes=sizes["limit"]) if "limit" in sizes else failure.allocator
        return evolve(failure, allocator=pool, notes=(*failure.notes, *notes))
    return evolve(failure, device=_device(failure, text, sizes), allocator=_allocator(failure, sizes))


def _of_one_message(lines: Sequence[str]) -> Iterator[str]:
    """A message goes on for as long as its lines state sizes, with at most one line between them that does not."""
    yield lines[0]
    for line, following in zip(lines[1:], [*lines[2:], ""], strict=False):
        if "Traceback" in line or not any(role != "buffer" for role, _ in _sizes(f"{line}\n{following}")):
            return
        yield line


def _sizes(text: str) -> Iterator[tuple[str, int]]:
    """Each size whose role the words beside it give."""
    previous_end = 0
    for quantity in compiled(_QUANTITY).finditer(text):
        before = re.split(r"[.;]\s", text[max(previous_end, quantity.start() - _FARTHEST_ROLE) : quantity.start()])[-1]
        after = text[quantity.end() : quantity.end() + _FARTHEST_ROLE]
        size = _in_bytes(quantity, before, after)
        if size is None:
            continue
        previous_end = quantity.end()
        if role := _role(before, after):
            yield role, size


def _in_bytes(quantity: re.Match[str], before: str, after: str) -> int | None:
    number, unit = re.sub(r"[,\s]", "", quantity["number"]), quantity["unit"]
    if unit and unit[0].upper() in "KMGTPE":
        return parse_size(number + unit[0])
    if unit:
        return round(float(number))
    if not number.isdigit() or int(number) < _SMALLEST_BARE_SIZE or compiled(_COUNTS_SOMETHING_ELSE).match(after):
        return None
    return int(number) if compiled(_JUST_BEFORE_A_BARE_NUMBER).search(before) else None


def _role(before: str, after: str) -> str | None:
    """The word right after a size, unless that introduces the next size, and otherwise the last one before it."""
    if compiled(_USED_OF).match(before) and compiled(_USED).match(after):
        return "limit"
    if compiled(_LABELLED_AS_NEEDED).search(before):
        return "requested"
    roles = compiled(_ROLES)
    earlier = [word.lastgroup for word in roles.finditer(before)]
    filler = compiled(_BEFORE_A_LATER_ROLE).match(after)
    later = roles.match(after, filler.end() if filler else 0)
    next_size = compiled(_STARTS_THE_NEXT).match(after, later.end()) if later else None
    if later and not (next_size and (earlier or next_size["sign"])):
        return later.lastgroup
    if "limit" in earlier[-2:]:  # as in "maximum allocation size"
        return "limit"
    if earlier:
        return earlier[-1]
    return "buffer" if compiled(_SIZE_OF_A_BUFFER).search(before) else None


def _memory(text: str) -> str | None:
    """The most particular kind that is named: a GPU's driver speaks of the host's pinned memory too."""
    named = {word.lastgroup for word in compiled(_MEMORIES).finditer(text)}
    first = text.partition("\n")[0]
    if re.search(r"(?i)(?:host|system|cpu)[\s_]?mem", first) and not re.search(r"(?i)(?:gpu|device) and ", first):
        named.discard("device")
    return next((kind for kind in ("pinned", "shared", "device", "host") if kind in named), None)


def _device_nearby(lines: Sequence[str]) -> str | None:
    """Only a device is taken from other lines, since any log has words for the host."""
    named = {word.lastgroup for word in compiled(_MEMORIES).finditer("\n".join(lines))}
    return "device" if "device" in named else None


def _tensor(text: str) -> Tensor | None:
    if not (shape := compiled(_SHAPE).search(text)):
        return None
    dtype = compiled(_DTYPE).search(text)
    return Tensor(tuple(map(int, re.findall(r"\d+", shape[1]))), dtype[0] if dtype else None)


def _device(failure: Failure, text: str, sizes: dict[str, int]) -> Device | None:
    device = evolve(failure.device or Device(), total_bytes=sizes.get("total"), free_bytes=sizes.get("free"))
    if device.kind is None and (kind := compiled(_DEVICE_KINDS).search(text)):
        device = evolve(device, kind=(kind["kind"] or kind.lastgroup or "").lower())
    if device.index is None and (index := compiled(_DEVICE_INDEX).search(text)):
        device = evolve(device, index=int(index[1]))
    return None if device == Device() else device


def _allocator(failure: Failure, sizes: dict[str, int]) -> Allocator | None:
    pool = evolve(failure.allocator or Allocator(), allocated_bytes=sizes.get("allocated"))
    # Some writers mean by "reserved" only the part that is not allocated.
    if sizes.get("reserved", -1) >= sizes.get("allocated", 0):
        pool = evolve(pool, reserved_bytes=sizes["reserved"])
    if "limit" in sizes:
        pool = evolve(pool, limit_bytes=sizes["limit"], limit_kind="pool")
    return None if pool == Allocator() else pool
