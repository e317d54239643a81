"""What the name of a file or folder says about its place in training."""

import re
from dataclasses import dataclass

# Suffixes that only a checkpoint has, and those that data may have as well.
CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|safetensors)(\.tar)?$", re.IGNORECASE)
WEIGHTS = re.compile(
    CHECKPOINT.pattern + r"|\.(bin|npz|gguf|mpk|bpk|pkl|msgpack|h5|keras|distcp)$|_CHECKPOINT_METADATA$",
    re.IGNORECASE,
)
# `step-500-of-1000` is no shard.
SHARD = re.compile(r"(?<!step)(?<!iter)(?<!epoch)[-_.](\d+)[-_]of[-_](\d+)(?=\.\w+$)")

_NUMBER = r"(\d{1,15})(?:\.0)?(?!\d|\.\d)"
_START, _END = r"(?<![a-z])", r"(?![a-z])"
_STEP = r"(?:(?:global|train)?(?:step|iter|iteration|update)s?|it|ba)"
_EPOCH = r"(?:epochs?|ep|e)"
_THOUSANDS = {"": 1, "k": 1000, "m": 1_000_000}
# A count after the word for steps, such as `1,500`, `1.5k` or `1e5`.
_SPELLED = re.compile(
    rf"({_START}{_STEP}[-_=. ]?)(\d{{1,3}}(?:,\d{{3}}){{1,4}}|\d{{1,9}}\.\d{{1,6}}(?=[km])|\de\d)"
    r"([km]?)(?![a-z\d])"
)
_SAVED = r"(?:checkpoint|ckpt|chkpt|snapshot|model|weights|state|save)"
_DATE = r"20\d\d[-_.]?(?:0[1-9]|1[0-2])[-_.]?(?:0[1-9]|[12]\d|3[01])|\d\d[-_.]\d\d[-_.]20\d\d"
# A date with the time that may follow it, a time alone, seconds since 1970, and a rate such as `1e-4`.
_NOT_COUNTS = re.compile(
    rf"(?<!\d)(?:(?:{_DATE})(?:[-_ t]?\d\d([-_:.]?)\d\d(?:\1\d\d)?)?|\d\d([-:])\d\d\2\d\d"
    r"|1[4-9]\d{8}(?:\d{3})?|\d+(?:\.\d+)?e-\d+)(?!\d)"
)
# A fraction, and a number that something other than a step labels.
_NOT_STEPS = re.compile(
    rf"\d+[.,]\d+|=-?[\d.]+|{_START}(?:[a-z]*loss|acc|accuracy|score|reward|ppl|bleu|wer|fid|auc|map|f1|top"
    r"|best|lr|bs|batch|seed|rank|fold|shard|part|split|stage|trial|run|exp|job|version|v|gpu|node|layers?"
    r"|of|dim|size|len|resnet|vgg|gpt|llama|states|tp|pp|dp|mp)[-_.]?\d+(?:[.,]\d+)?"
)
_LAST = re.compile(rf"{_START}(final|last|latest){_END}|^(pytorch_|adapter_)?model$|^weights$")
_NOT_LAST = re.compile(rf"{_START}(best|init|initial|base|pretrained){_END}")
_COMPANION = re.compile(rf"{_START}(optim|optimizer|opt|scheduler|scaler|rng|ema){_END}")


@dataclass(frozen=True)
class Clues:
    """A `step` is called one, as in `step=500`. A `number`, as in `model_500`, may be one."""

    step: int | None
    epoch: int | None
    number: int | None
    # It is the state at the end of training; or it cannot be that, such as the best so far.
    is_final: bool
    is_earlier: bool
    # It is no model, but is saved beside one.
    is_companion: bool
    # It is a name such as `checkpoint-500` or `500`, and nothing more.
    is_plain: bool

    @property
    def position(self) -> int | None:
        return next((each for each in (self.step, self.number, self.epoch) if each is not None), None)


def clues(name: str) -> Clues:
    stem = _SPELLED.sub(_in_digits, WEIGHTS.sub("", SHARD.sub("", name)).lower())
    step, rest = _labelled(_STEP, stem)
    epoch, rest = _labelled(_EPOCH, _NOT_COUNTS.sub("~", rest))
    rest = re.sub(rf"{_START}({_SAVED})[-_.]?(?=\d)", "~", rest)
    numbers = re.findall(r"(?<![a-z\d])(\d{1,15})(k?)(?![a-z\d])", _NOT_STEPS.sub("~", rest))
    number = int(numbers[0][0]) * _THOUSANDS[numbers[0][1]] if len(numbers) == 1 else None
    if epoch is None and name.endswith((".h5", ".keras")):  # Keras numbers its files by epoch
        epoch, number = number, None
    return Clues(
        step,
        epoch,
        number,
        is_final=bool(_LAST.search(stem)),
        is_earlier=bool(_NOT_LAST.search(stem)),
        is_companion=bool(_COMPANION.search(stem)),
        is_plain=number is not None and bool(re.fullmatch(rf"(.*{_SAVED}[-_.]?)?\d+k?", stem)),
    )


def natural(text: str) -> list[tuple[str, int]]:
    """A key by which `version_9` comes before `version_10`."""
    return [(word, int(digits or -1)) for word, digits in re.findall(r"(\D*)(\d{0,30})", text)]


def _in_digits(match: re.Match[str]) -> str:
    return f"{match[1]}{round(float(match[2].replace(',', '')) * _THOUSANDS[match[3]])}"


def _labelled(label: str, stem: str) -> tuple[int | None, str]:
    """The number that has this label, as in `step_500` or `500steps`, and the rest of the name."""
    patterns = (
        # In `3epochs_500`, the label belongs to the number before it.
        rf"{_START}(?<!\d(?=[a-z]+s[-_]\d))(?:{label})[-_=. ]?{_NUMBER}((?:[km]{_END})?)",
        rf"(?<![\d.]){_NUMBER}([km]?)[-_]?(?!e\b|e\d){label}{_END}",
    )
    for pattern in patterns:
        if match := re.search(pattern, stem):
            return int(match[1]) * _THOUSANDS[match[2]], f"{stem[: match.start()]}~{stem[match.end() :]}"
    return None, stem
