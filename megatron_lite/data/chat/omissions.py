"""What a record can hold and its sample lack: the kinds, their counts, and the way out of each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from megatron_lite.data.records import BadRecord, Place

_LISTED_NAMES = 8
_NAME_LENGTH = 40
_OTHER_TEMPLATE = "Give a --chat-template that prints them"


class Kind(Enum):
    """Each value is what happened, and the way out. `{}` stands for the names of keys."""

    SYSTEM = (
        "the chat template leaves out the system message",
        "Move its text into the first user message, or give a --chat-template that prints it",
    )
    TEXT = ("the chat template leaves out all or part of the text of messages of role {}", _OTHER_TEMPLATE)
    CALL = ("the chat template leaves out tool calls", f"{_OTHER_TEMPLATE} all, or remove those conversations")
    ARGUMENTS = ("the chat template leaves out the arguments of tool calls", _OTHER_TEMPLATE)
    CALL_END = (
        "the chat template prints no stop token after tool calls, so the model does not learn to wait for the result",
        "Give a --chat-template that ends them as it ends other replies",
    )
    TOOLS = ("the chat template leaves out the definitions of tools", f"{_OTHER_TEMPLATE}, or move them to 'system'")
    DOCUMENTS = ("the chat template leaves out documents", f"{_OTHER_TEMPLATE}, or move them into a message")
    REASONING = (
        "the chat template leaves out the reasoning of replies",
        "--sft-reasoning-per-reply trains each reply with its own",
    )
    LAST_REASONING = (
        "the chat template leaves out the reasoning even of a last reply",
        "Turn its reasoning on in 'chat_template_kwargs', or give a --chat-template that prints it",
    )
    CONTEXT_REASONING = (
        "the chat template leaves out the reasoning of replies that take no loss",
        "It does so at inference too; to train on that reasoning, let those replies take a loss",
    )
    SECOND_SYSTEM = ("the record's 'system' is left out, as a message gives another", "Keep one of the two")
    WEIGHT = (
        "a weight or switch asks for a loss on messages of role {}, but only replies take one",
        "Remove it, or give those messages the role 'assistant'",
    )
    VARIABLE = (
        "the chat template does not read {} of 'chat_template_kwargs'",
        "Check the spelling, or give a --chat-template that does",
    )
    MESSAGE_KEY = (
        "the sample lacks the message key(s) {}",
        "If they are more than notes, move them into 'content', or give a --chat-template that prints them",
    )
    RECORD_KEY = (
        "nothing reads the record key(s) {}",
        "If they are more than notes, move text and weights into the messages, and the template's settings into "
        "'chat_template_kwargs'",
    )
    PARQUET = (
        "Parquet's fixed columns have lost which values of tools and arguments were null, whether 1.0 was 1, how "
        "dates were spelled, or the order of keys",
        "Nulls are read as absent and whole numbers as integers. To keep them exact, store 'arguments' and 'tools' as "
        "JSON strings, or use JSON Lines",
    )


class Omission(NamedTuple):
    """`name` is the key or the role, for the kinds that list them."""

    kind: Kind
    name: str = ""


@dataclass
class Tally:
    """How often something happened, and the first case."""

    count: int = 0
    first: Place | BadRecord | None = None

    def add(self, case: Place | BadRecord) -> None:
        self.count += 1
        self.first = self.first or case

    def merge(self, later: Tally) -> None:
        self.count += later.count
        self.first = self.first or later.first

    def to_json(self, paths: Sequence[str]) -> list[Any]:
        """A file is told by its place in `paths`."""
        if self.first is None:
            return []
        place, problem = self.first if isinstance(self.first, BadRecord) else (self.first, None)
        return [self.count, paths.index(place.path), place.number, place.unit, problem]

    @classmethod
    def from_json(cls, value: list[Any], paths: Sequence[str]) -> Tally:
        if not value:
            return cls()
        count, file, number, unit, problem = value
        place = Place(paths[file], number, unit)
        return cls(count, place if problem is None else BadRecord(place, problem))


class OmissionCounts:
    """Counts the records that have each kind, in bounded memory."""

    def __init__(self) -> None:
        self._tallies: defaultdict[Kind, Tally] = defaultdict(Tally)
        self._names: defaultdict[Kind, set[str]] = defaultdict(set)

    def add(self, place: Place, omissions: Iterable[Omission]) -> None:
        kinds = set()
        for kind, name in sorted(omissions, key=lambda omission: omission.name):
            kinds.add(kind)
            if len(self._names[kind]) <= _LISTED_NAMES:
                self._names[kind].add(name[:_NAME_LENGTH])
        for kind in kinds:
            self._tallies[kind].add(place)

    def merge(self, later: OmissionCounts) -> None:
        for kind, tally in later._tallies.items():
            self._tallies[kind].merge(tally)
            self._names[kind] = set(sorted(self._names[kind] | later._names[kind])[: _LISTED_NAMES + 1])

    def to_json(self, paths: Sequence[str]) -> dict[str, Any]:
        return {kind.name: [tally.to_json(paths), sorted(self._names[kind])] for kind, tally in self._tallies.items()}

    @classmethod
    def from_json(cls, value: dict[str, Any], paths: Sequence[str]) -> OmissionCounts:
        omissions = cls()
        for name, (tally, names) in value.items():
            omissions._tallies[Kind[name]] = Tally.from_json(tally, paths)
            omissions._names[Kind[name]] = set(names)
        return omissions

    def notices(self, records: int, noun: str = "conversations") -> Iterator[str]:
        for kind in Kind:
            if tally := self._tallies.get(kind):
                what, way_out = kind.value
                names = sorted(self._names[kind])
                listed = ", ".join(map(repr, names[:_LISTED_NAMES]))
                if len(names) > _LISTED_NAMES:
                    listed += " and others"
                yield (
                    f"in {tally.count:,} of {records:,} {noun}, {what.format(listed)} (the first: "
                    f"{tally.first}). {way_out}."
                )
