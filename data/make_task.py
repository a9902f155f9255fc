"""Turn HellaSwag, ARC or PIQA into a task file, worded as lm-eval words it.

pip install datasets
python data/make_task.py hellaswag hellaswag.jsonl
"""

import argparse
import json
import re
import sys
from pathlib import Path

from xtrain.files import replace_atomically

Question = tuple[str, list[str], int]  # the prompt, the choices and the answer's index


def without_markup(text: str) -> str:
    """Half of HellaSwag is from wikiHow, and has tags such as [title] and [step]."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def hellaswag(row: dict) -> Question:
    prompt = f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}"
    return without_markup(prompt), list(map(without_markup, row["endings"])), int(row["label"])


def arc(row: dict) -> Question:
    texts, labels = row["choices"]["text"], row["choices"]["label"]
    return f"Question: {row['question']}\nAnswer:", texts, labels.index(row["answerKey"])


def piqa(row: dict) -> Question:
    return f"Question: {row['goal']}\nAnswer:", [row["sol1"], row["sol2"]], row["label"]


TASKS = {  # the wording; then the data set, its part, and the split that published scores use
    "hellaswag": (hellaswag, "Rowan/hellaswag", None, "validation"),
    "arc_easy": (arc, "allenai/ai2_arc", "ARC-Easy", "test"),
    "arc_challenge": (arc, "allenai/ai2_arc", "ARC-Challenge", "test"),
    "piqa": (piqa, "baber/piqa", None, "validation"),
}


def task_row(task: str, row: dict) -> dict:
    """The space goes with the prompt, since lm-eval does not count it in a choice's length."""
    prompt, choices, answer = TASKS[task][0](row)
    return {"prompt": prompt + " ", "choices": choices, "answer": answer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    if args.file.exists():
        sys.exit(f"{args.file} exists: name another file")
    import datasets  # slow to import

    _, name, part, split = TASKS[args.task]
    rows = datasets.load_dataset(name, part, split=split)
    args.file.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(args.file) as temporary, temporary.open("w", encoding="utf-8") as file:
        for row in rows:
            file.write(json.dumps(task_row(args.task, row), ensure_ascii=False) + "\n")
    print(f"{args.file}: {len(rows):,} questions")


if __name__ == "__main__":
    main()
