"""The running example: tools, instructions and a survey, in two layouts. The people are made up."""

from collections.abc import Sequence

INSTRUCTIONS = """\
You read member surveys for a town library. Tools that staff can run on your advice:
{"name": "send_email", "arguments": {"address": "string", "text": "string"}}
{"name": "open_ticket", "arguments": {"topic": "string", "urgent": "boolean"}}
Read the survey, then say in one short sentence what this member wants the library to change."""

QUESTIONS = (
    "What is your email address? We use it only to reply to this survey.",
    "How often have you come to the library in the past twelve months? Count visits to the main "
    "building, to either branch and to the mobile van, but not use of the website or the app.",
    "What do you mostly come for? It might be borrowing books, films or tools, using a computer or "
    "a printer, finding a quiet desk, bringing children to story time, or an evening class.",
    "How easy is it to find what you want? Think of the catalogue, the signs on the shelves, the "
    "help that you get at the front desk, and how long you wait for a book that you have reserved.",
    "How likely are you to recommend the library to a friend or a neighbour? Give a number from 0 "
    "to 10, where 0 means that you would warn them off and 10 that you have already told them.",
    "What one thing should we change next year? We read every answer, and the three that come up "
    "most often go to the town council together with our budget, so be as specific as you can.",
)

TOPICS = ("Email", "Visits", "Comes for", "Finding things", "Score", "Asks the library to")

ANSWERS = {
    "Ana": ("ana@example.com", "Weekly", "Novels", "Easy", "9", "Open on Sundays"),
    "Bo": ("bo@example.org", "Twice", "The printer", "Hard", "4", "Fix the printer"),
    "Chidi": ("chidi@example.net", "Daily", "A quiet desk", "Fine", "8", "Add more desks"),
}
REQUEST = "Write one sentence that starts: This member asks the library to"


def answers_in_the_blanks(answers: Sequence[str]) -> str:
    pairs = enumerate(zip(QUESTIONS, answers, strict=True), start=1)
    lines = [f"{number}. {question}\nAnswer: {answer}" for number, (question, answer) in pairs]
    return "\n".join([*lines, "", REQUEST])


def answers_at_the_bottom(answers: Sequence[str]) -> str:
    labelled = [f"{topic}: {answer}" for topic, answer in zip(TOPICS, answers, strict=True)]
    return "\n".join([*_numbered(QUESTIONS), "", "Answers:", *_numbered(labelled), "", REQUEST])


def _numbered(lines: Sequence[str]) -> list[str]:
    return [f"{number}. {line}" for number, line in enumerate(lines, start=1)]
