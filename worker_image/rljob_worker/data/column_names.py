"""The names that each of our columns goes by, in order of preference."""

from rljob_api.spec.data import TEXT_COLUMNS

COLUMN_NAMES = {
    **{column: (column,) for column in TEXT_COLUMNS},
    "prompt": ("prompt", "question", "problem", "instruction", "query", "input"),
    "completion": ("completion", "response", "output"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "answer": ("answer", "final_answer", "ground_truth", "solution"),
}
KNOWN_COLUMNS = frozenset(name for names in COLUMN_NAMES.values() for name in names)
