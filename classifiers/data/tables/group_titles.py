"""Which column titles name a group of images, such as a patient, a slide or a video."""

import enum
import functools
import re
from typing import NamedTuple

MIN_GROUPS = 5  # a column of fewer sites, batches or animals states a fact about the images


class Level(enum.IntEnum):
    """What a column identifies. The first level that a table has decides its groups."""

    INDIVIDUAL = 0
    SOURCE = 1  # what several images were taken of, or cut from
    BATCH = 2  # a looser collection, which may as well be a class or a mere fact


class GroupTitle(NamedTuple):
    level: Level
    has_id_word: bool  # as `patient_id` has, and `patient` has not
    may_be_a_kind: bool  # a column `animal` holds "cat" as often as "A017"


_NOUNS = {
    Level.INDIVIDUAL: (
        "patient|paciente?|subject|subj|participant|person|individual|donor|volunteer|proband"
        "|mrn|medicalrecord|(?:pat|pt|sub|usubj|nhs)(?=id|no$|num)|pid|eid"
        "|animal|mouse|rat|cow|pig|dog|horse|sheep|fish|bird|child|infant|driver|speaker|signer"
    ),
    Level.SOURCE: (
        "case|study|series|exam|examination|accession|encounter|admission|hadm|visit|scan|volume"
        "|lesion|tumou?r|nodule|polyp|eye|slide|wsi|biopsy|specimen|sample|tissue|block|embryo"
        "|video|vid|movie|clip|sequence|seq|recording|track|tracklet|episode|burst|session"
        "|plant|tree|leaf|fruit|wafer|serial|vehicle|document|doc|observation|identity"
    ),
    Level.BATCH: (
        "group|batch|lot|site|user|part|product|item|object|scene|plate|well|plot|field|family"
    ),
}
_NEVER_A_KIND = re.compile(
    "patient|paciente?|subject|subj|participant|person|individual|donor|volunteer|proband|mrn"
    "|medicalrecord|pid|eid|driver|speaker|signer|slide|wsi|video|clip|recording|accession"
)
_ID_WORD = "ids?|uu?id|guid|identifier|barcode|no|nr|nbr|num|number|idx|index|key|hash|ref|tag"
_OTHER_WORD = "name|code|instance|file|filename|path|url|study|record"
_QUALIFIER = re.compile(
    f"({_ID_WORD}|source|src|orig|original|parent|anon|anonymi[sz]ed|hashed|unique|de|do|du)*"
)
_TITLES = {
    level: re.compile(f"({nouns})((?:{_ID_WORD}|{_OTHER_WORD})*)")
    for level, nouns in _NOUNS.items()
}


_CIRCUMSTANCE = re.compile(
    "(group|animal|case|study|series|exam|lesion|specimen|part|batch|lot|sequence|session|site"
    "|user)(name|code)?"
)


def names_a_circumstance(key: str) -> bool:
    """Whether a `title_key` is an unlikely label, even where its cells are not identifiers."""
    return bool(_CIRCUMSTANCE.fullmatch(key))


def is_code(cell: str) -> bool:
    """Whether a cell looks like an identifier, such as `A017` or `17`, unlike `cat` or `1.75`."""
    return any(map(str.isdigit, cell)) and not re.fullmatch(r"-?\d*[.,]\d*[1-9]0*", cell)


@functools.lru_cache(256)
def group_title(title: str) -> GroupTitle | None:
    """The kind of group that a title such as `PatientID` or `source_video` names, if any."""
    title = re.sub(r"\(.*?\)", "", title[:100]).replace("#", " no ")
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", title)]
    for start in range(len(words)):
        before, rest = "".join(words[:start]), "".join(words[start:])
        for level, pattern in _TITLES.items():
            if not (match := pattern.fullmatch(rest)):
                continue
            has_id_word = words[0] == "id" or bool(re.search(f"({_ID_WORD})$", match[2]))
            is_certain = has_id_word or match[1] == "mrn"
            # `tcga_case_id` names a case, but `use_case` and `age_group_id` name no group.
            if _QUALIFIER.fullmatch(before) or (is_certain and level != Level.BATCH):
                may_be_a_kind = not (has_id_word or _NEVER_A_KIND.fullmatch(match[1]))
                return GroupTitle(level, has_id_word, may_be_a_kind)
    return None
