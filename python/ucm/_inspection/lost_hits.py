"""Says why a server cannot hit what the store holds of its model."""

import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from ucm._core import Settings
from ucm._errors import StoreError
from ucm._inspection.model_notes import Note, changed_names, read_notes, write_note
from ucm._inspection.scan import Inspection, Medium, TierInfo, tiers_of
from ucm._settings.store import is_third_party_key
from ucm._sizes import size_text
from ucm.logger import init_logger

logger = init_logger(__name__)

WEIGHTS, PRIVATE = "weights", "unknown, and private to one run"
_UNSET = "unset"
_MOST_NAMED = 3  # differences in a sentence, and sentences about a model
_SAMPLE_RECORDS = 2000  # every engine of a fleet may start at once


def _is_same_model(one: Note, other: Note) -> bool:
    weights = one.inputs.get(WEIGHTS, PRIVATE)
    has_same_weights = weights != PRIVATE and weights == other.inputs.get(WEIGHTS)
    return has_same_weights or not {*one.names}.isdisjoint(other.names)


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [name for name in {**new, **old} if old.get(name) != new.get(name)]


def _contrast(old: Note, new: Note, server: str) -> str:
    if not old.inputs:
        if old.dtype != new.dtype:
            return f"with dtype {old.dtype}; {server} has {new.dtype}"
        return "by an older UCM, which kept no note of its settings"
    names = changed_names(old.keying, new.keying) + _differing(old.inputs, new.inputs)
    if not names and new.inputs.get(WEIGHTS) == PRIVATE:
        return "by another run whose cache was private to it"
    if not (names := names or _differing(old.effects, new.effects)):
        return "with settings that UCM keeps no note of"
    theirs, ours = ({**note.inputs, **note.effects, **note.keying} for note in (old, new))
    named, more = names[:_MOST_NAMED], names[_MOST_NAMED:]
    return (
        f"with {' and '.join(f'{name} {theirs.get(name, _UNSET)}' for name in named)}; "
        f"{server} has {' and '.join(ours.get(name, _UNSET) for name in named)}"
    ) + f" (and {len(more)} more)" * bool(more)


def _sentences(
    namespace: bytes,
    note: Note,
    others: Mapping[bytes, Note],
    sizes: Mapping[bytes, float],
    server: str,
    about: str = "",
) -> list[str]:
    """`others` has the namespace itself if its keying has changed. A size may be NaN."""
    by_contrast: dict[tuple[str, bool], float] = {}
    for key, other in others.items():
        if sizes.get(key):
            group = _contrast(other, note, server), key == namespace
            by_contrast[group] = by_contrast.get(group, 0) + sizes[key]
    sentences = []
    for (contrast, is_own), size in sorted(by_contrast.items(), key=lambda each: -each[1]):
        amount = f"{'up to ' if is_own else about}{size_text(size)} were"
        sentences.append(f"{'KV was' if math.isnan(size) else amount} stored {contrast}")
    return sentences[:_MOST_NAMED]


def explain_store(notes: Mapping[bytes, Note], sizes: Mapping[bytes, int]) -> list[str]:
    """Compares each model's records with the server that started last."""
    lines, left = [], dict(sorted(notes.items(), key=lambda each: -each[1].time))
    while left:
        namespace, note = next(iter(left.items()))
        others = {key: left.pop(key) for key in [*left] if _is_same_model(note, left[key])}
        del others[namespace]
        if changed_names(note.earlier_keying, note.keying):
            others[namespace] = replace(note, keying=note.earlier_keying)
        if note.inputs:
            sentences = _sentences(namespace, note, others, sizes, "the latest server")
            lines += [f"{note.names[0]}: {each}" for each in sentences]
    return lines


def _sizes(settings: Settings, tier: TierInfo) -> tuple[dict[bytes, float], bool]:
    """By namespace, and whether they are estimates. Keys spread a directory's records evenly."""
    alone = [each for each in settings if not is_third_party_key(each[0])]
    with closing(Inspection([*alone, ("store_pipeline", tier.name)])) as inspection:
        inspection.reach(threading.TIMEOUT_MAX)
        if not (tier := inspection.tiers()[0]).is_there:
            return {}, False
        most = _SAMPLE_RECORDS if tier.medium is Medium.DIRECTORY else 2**63
        found, share = inspection.sample(tier, most)
    return {each.namespace: each.bytes / share for each in found.namespaces}, share < 1


def _explain_start(
    settings: Settings,
    tiers: Sequence[TierInfo],
    notes: Mapping[bytes, Note],
    namespace: bytes,
    note: Note,
) -> list[str]:
    others = {key: other for key, other in notes.items() if _is_same_model(note, other)}
    latest = max(others, key=lambda key: others[key].time, default=namespace)
    if namespace in others and not changed_names(others[namespace].keying, note.keying):
        del others[namespace]
    if not others or not tiers:
        return []
    directories = [tier for tier in tiers if tier.medium is Medium.DIRECTORY]
    if not directories and tiers[-1].medium is not Medium.POOL:
        # Such a tier is slow or impossible to list, so only a change since the last start is named.
        return _sentences(namespace, note, others, {latest: math.nan}, "this server")
    sizes, is_estimate = _sizes(settings, (directories or tiers)[-1])
    return _sentences(namespace, note, others, sizes, "this server", "about " * is_estimate)


def _leave(settings: Settings, namespace: bytes, note: Note, explains: bool) -> None:
    try:
        tiers = tiers_of(settings)
        notes = read_notes(tiers) if explains else {}
        try:
            write_note(tiers, namespace, note)
        except OSError as error:  # a read-only store has its explanation all the same
            logger.debug("`ucm stat` may not know this model's name: %s", error)
        for sentence in _explain_start(settings, tiers, notes, namespace, note):
            logger.warning("some KV of this model cannot hit: %s", sentence)
    except (OSError, StoreError) as error:
        logger.debug("cannot tell what else the store holds of this model: %s", error)


def leave_note(
    settings: Settings, namespace: bytes, note: Note, *, explains: bool = False
) -> threading.Thread:
    """One that `explains` logs what cannot hit. Nothing waits for it, since a mount may hang."""
    arguments = settings, namespace, note, explains
    thread = threading.Thread(None, _leave, "ucm-note", arguments, daemon=True)
    thread.start()
    return thread
