"""Which LoRA adapter each sequence has, and which of the engine's slots holds it."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from draftwire.errors import StartupError
from draftwire.worker.sequence_table import Refusal, SequenceKey
from draftwire_engine.batch import NO_SLOT
from draftwire_engine.engine import Engine
from draftwire_engine.lora.adapter import Adapter

Item = TypeVar("Item")


class AdapterSlots:
    """A step with more adapters than slots takes several passes, so nothing waits for a slot."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # The keys are digests. Another thread replaces this mapping, and never changes it in place.
        self.held: Mapping[str, Adapter] = {}
        self._by_sequence: dict[SequenceKey, Adapter] = {}
        self._slots = OrderedDict[str, int]()  # The least recently used is first.

    def assign(self, key: SequenceKey, digest: str) -> None:
        """Raises Refusal for an adapter that this target lacks."""
        if digest == self._digest_of(key):
            return
        if key in self._by_sequence:
            raise Refusal.invalid("a sequence cannot change its adapter")
        if not (adapter := self.held.get(digest)):
            raise Refusal.invalid("its adapter is not loaded")
        self._by_sequence[key] = adapter

    def release(self, key: SequenceKey) -> None:
        self._by_sequence.pop(key, None)

    def passes(self, items: list[Item], key_of: Callable[[Item], SequenceKey]) -> list[list[Item]]:
        """Divides items so that each pass's adapters fit the slots. Those in slots run first."""
        if not self._by_sequence:
            return [items] if items else []
        digests = [self._digest_of(key_of(each)) for each in items]
        ordered = sorted(dict.fromkeys(filter(None, digests)), key=lambda x: x not in self._slots)
        pass_of = {x: index // self._engine.options.max_loras for index, x in enumerate(ordered)}
        passes: dict[int, list[Item]] = {}
        for item, digest in zip(items, digests, strict=True):
            passes.setdefault(pass_of.get(digest, 0), []).append(item)
        return [each for _, each in sorted(passes.items())]

    def place(self, keys: Iterable[SequenceKey]) -> list[int]:
        """Copies one pass's adapters into slots, and returns each sequence's slot."""
        return self._place([self._by_sequence.get(key) for key in keys])

    def require_finite(self, name: str, adapter: Adapter) -> None:
        """Finite weights can still overflow, which would fail every request that has them."""
        if self._engine.overflows(*self._place([adapter])):
            raise StartupError(f"the adapter {name} overflows on a test prompt")

    def _place(self, adapters: list[Adapter | None]) -> list[int]:
        wanted = {each.digest: each for each in adapters if each}
        for digest, adapter in wanted.items():
            if digest not in self._slots:
                slot = self._free_slot(wanted)
                self._engine.set_adapter(slot, adapter)
                self._slots[digest] = slot
            self._slots.move_to_end(digest)
        return [self._slots[each.digest] if each else NO_SLOT for each in adapters]

    def _free_slot(self, wanted: Collection[str]) -> int:
        if unused := set(range(self._engine.options.max_loras)) - set(self._slots.values()):
            return min(unused)
        return self._slots.pop(next(each for each in self._slots if each not in wanted))

    def _digest_of(self, key: SequenceKey) -> str:
        return adapter.digest if (adapter := self._by_sequence.get(key)) else ""
