"""Small tasks with one right answer, made from word lists that a model wrote.

The recipes' learning rates are set on `TUNING` alone, and judged on `UNSEEN`. No held-out prompt
occurs in training.
"""

import csv
from collections.abc import Callable
from pathlib import Path
from random import Random

Example = tuple[str, str]
Task = Callable[[Random], Example]
FIELDS = "question,answer"


def words(text: str) -> list[str]:
    return text.split("|")


MONTHS = words(
    "January|February|March|April|May|June|July|August|September|October|November|December"
)
NUMBERS = words("one|two|three|four|five|six|seven|eight|nine")
CITIES = words(
    "Oslo|Lisbon|Cairo|Denver|Kyoto|Perth|Lima|Dublin|Prague|Nairobi|Boston|Madrid|Seoul|Quebec|"
    "Vienna|Athens|Havana|Zurich|Mumbai|Naples|Glasgow|Toronto|Helsinki|Santiago"
)


def mood(random: Random) -> Example:
    """Three classes, with negation."""
    thing = random.choice(words("soup|service|room|bread|music|view|coffee|garden|bed|price|film"))
    qualities = {
        "positive": words("superb|lovely|great|delightful|excellent|wonderful|good|charming"),
        "negative": words("awful|dreadful|bad|horrid|terrible|poor|miserable|unpleasant"),
        "neutral": words("average|ordinary|passable|middling|as usual|so-so"),
    }
    label = random.choice(list(qualities))
    quality = random.choice(qualities[label])
    if label != "neutral" and random.random() < 0.3:
        quality = f"{random.choice(words('not|not at all|far from|hardly'))} {quality}"
        label = "negative" if label == "positive" else "positive"
    form = random.choice(
        words("The {} was {}.|I found the {} {}.|Honestly, their {} is {}!|We thought the {} {}.")
    )
    return form.format(thing, quality), label


def date(random: Random) -> Example:
    """A date in words, to ISO 8601."""
    year, month, day = random.randint(1990, 2029), random.randint(1, 12), random.randint(1, 28)
    name = MONTHS[month - 1]
    written = random.choice(
        [f"{day} {name} {year}", f"{name} {day}, {year}", f"{name[:3]} {day} {year}"]
    )
    form = random.choice(words("It opened on {}.|Due by {}, please.|{} was a long day.|Sent {}"))
    return form.format(written), f"{year}-{month:02}-{day:02}"


def order(random: Random) -> Example:
    """Two items and their counts, out of a sentence."""
    menu = words("tea|scone|coffee|bagel|muffin|juice|waffle|salad|pie|lemonade|cookie|burger")
    items = [(random.randint(1, 9), item) for item in random.sample(menu, 2)]
    spoken = [f"{NUMBERS[count - 1]} {item}{'s' * (count > 1)}" for count, item in items]
    form = random.choice(
        words("Could we have {} and {}?|{}, and {} as well.|We'll take {} with {}.|Bring {} and {}")
    )
    return form.format(*spoken), "; ".join(f"{item} x{count}" for count, item in items)


def tickets(random: Random) -> Example:
    """A support ticket, to one of five queues."""
    troubles = {
        "billing": "I was charged twice|my invoice shows the wrong amount|the refund has not come|"
        "my card was declined at renewal|there is a fee that I never agreed to|I need a receipt",
        "shipping": "my parcel has not arrived|the tracking page has not moved|"
        "the box came crushed|it was delivered next door|the courier left no note|"
        "half of the order is missing",
        "account": "I cannot log in|the reset link has expired|I want to change my email|"
        "my profile is locked|the two-step code never comes|please delete my profile",
        "technical": "the app crashes at start|the page stays blank|sync fails with an error|"
        "the screen freezes|uploads stop halfway|the update will not install",
        "sales": "we want a quote for fifty seats|is there a student discount|can we book a demo|"
        "which plan suits a small team|we would like a trial|do you work with resellers",
    }
    label = random.choice(list(troubles))
    opening = random.choice(words("Hello,|Hi team,|Dear support,|Good morning,|Help,|Once again,"))
    closing = random.choice(
        words("Thanks.|Please answer soon.|This is urgent!|What should I do?|Regards.|Any news?")
    )
    trouble = random.choice(words(troubles[label]))
    return f"{opening} {trouble}. Ref {random.randint(100, 999)}. {closing}", label


def commands(random: Random) -> Example:
    """A spoken wish, to a call."""
    room = random.choice(words("kitchen|hall|bedroom|garage|office|attic|bathroom|cellar|porch"))
    device, level = random.choice(words("light|fan|radio|heater")), random.randint(15, 29)
    forms, call = random.choice(
        [
            ("turn on the {r} {d}|switch the {d} on in the {r}|start the {r} {d}", "on({d}, {r})"),
            (
                "turn off the {r} {d}|switch the {d} off in the {r}|stop the {r} {d}",
                "off({d}, {r})",
            ),
            ("make the {r} {n} degrees|set the {r} to {n}|I want {n} in the {r}", "heat({r}, {n})"),
            ("is the {r} {d} on|check the {d} in the {r}|how is the {r} {d}", "status({d}, {r})"),
        ]
    )
    wish = random.choice(words("Please {}.|Computer, {}.|{}, thanks|Now {}|Before I go, {}."))
    values = {"r": room, "d": device, "n": level}
    return wish.format(random.choice(words(forms)).format(**values)), call.format(**values)


def bookings(random: Random) -> Example:
    """A request for a journey, to JSON."""
    (origin, goal), seats = random.sample(CITIES, 2), random.randint(2, 9)
    form = random.choice(
        words(
            "Book {n} seats from {a} to {b}.|We need {n} tickets to {b}, leaving from {a}.|"
            "From {a}, can {n} of us get to {b}?|Get {n} people to {b}; they live in {a}.|"
            "{a} to {b} for {n}, please."
        )
    )
    count = random.choice([str(seats), NUMBERS[seats - 1]])
    answer = f'{{"from": "{origin}", "to": "{goal}", "seats": {seats}}}'
    return form.format(n=count, a=origin, b=goal), answer


TUNING: list[Task] = [mood, date, order]
# The simplest comes first.
UNSEEN: list[Task] = [tickets, commands, bookings]


def write(task: Task, folder: Path, train: int = 300, held_out: int = 100) -> tuple[Path, Path]:
    """Writes the examples as two spreadsheets, for training and for scoring."""
    random, examples = Random(task.__name__), dict[str, str]()
    while len(examples) < train + held_out:
        examples.update([task(random)])
    rows = list(examples.items())
    random.shuffle(rows)
    paths = folder / f"{task.__name__}.csv", folder / f"{task.__name__}-held-out.csv"
    for path, part in zip(paths, (rows[:train], rows[train:]), strict=True):
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([FIELDS.split(","), *part])
    return paths
