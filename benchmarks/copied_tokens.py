"""Whether `explain` lights the right sentence for a token that the model has copied from it.

Each question has its answer in one sentence of the system message. If the model's own reply holds
that answer, its first token is a case. The part with the highest value there is the brightest.
"""

import bisect
import itertools

import runs

from lapa2_ext import explain

# Each sentence, a question that it answers, and the words that a right reply copies.
ASSISTANTS = {
    "You help the visitors of a museum.": [
        ("The museum opens at 9:40.", "When do you open?", "9:40"),
        ("A ticket costs 17 euros.", "How much is it to get in?", "17"),
        ("The café serves rhubarb cake.", "What can I eat there?", "rhubarb"),
        ("The nearest tram stop is Linden Quay.", "Where do I get off the tram?", "Linden"),
        ("This year's exhibition is about volcanoes.", "What is on this year?", "volcanoes"),
        ("We are closed on Thursdays.", "Is there a day when you are closed?", "Thursday"),
        ("The lockers are in the basement.", "Where can I leave my bag?", "basement"),
        ("Guided tours are held in Portuguese.", "What language are the tours in?", "Portuguese"),
    ],
    "You answer the guests of a mountain hotel.": [
        ("The wifi password is walnut83.", "How do I get online?", "walnut"),
        ("Guests must check out by 11:15.", "When do I have to leave?", "11:15"),
        ("The sauna is on the seventh floor.", "Where is the sauna?", "seventh"),
        ("Parking costs 26 francs a night.", "What do I pay for my car?", "26"),
        ("Tonight's soup is made of pumpkin.", "What is the soup today?", "pumpkin"),
        ("The shuttle bus is purple.", "How will I recognise the shuttle?", "purple"),
        ("The easiest hike leads to Lake Orrin.", "Where does the easiest hike go?", "Orrin"),
        ("Ski passes are sold at the bakery.", "Where do I buy a ski pass?", "bakery"),
    ],
    "You are the help desk of a software company.": [
        ("The server listens on port 6142.", "Which port do I connect to?", "6142"),
        ("Backups are kept for 45 days.", "How long do you keep backups?", "45"),
        ("Our data centre is in Helsinki.", "Where is my data stored?", "Helsinki"),
        ("The cheapest plan is called Sparrow.", "Which plan is the cheapest?", "Sparrow"),
        ("Plugins are written in Lua.", "What language do I need for a plugin?", "Lua"),
        ("Invoices are sent every Wednesday.", "When do invoices go out?", "Wednesday"),
        ("An upload may be up to 380 megabytes.", "How large can a file be?", "380"),
        ("Reports can be exported as Parquet.", "In what format can I export?", "Parquet"),
    ],
}


def main() -> None:
    parser = runs.parser(__doc__, "copied_tokens")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--dtype", default="auto")
    options, cases, right = runs.parse(parser), 0, {"effects": 0, "shares": 0}
    for role, facts in ASSISTANTS.items():
        system = " ".join([role, *(fact for fact, _, _ in facts), "Be brief."])
        for fact, question, answer in facts[: 1 if options.quick else None]:
            settings = {"system": system, "max_new_tokens": 32, "progress": False}
            settings |= {"reply": answer} if options.quick else {}
            found = explain(*runs.load(options.model, options.dtype), question, **settings)
            if (start := "".join(found.tokens).find(answer)) < 0:
                continue
            token = bisect.bisect([*itertools.accumulate(map(len, found.tokens))], start)
            cases += 1
            for view in right:
                brightest = max(found.parts, key=lambda x: getattr(x, view)[token])
                right[view] += brightest.text == fact
    runs.print_table([{"Lit by": x, "Right": f"{count} of {cases}"} for x, count in right.items()])


if __name__ == "__main__":
    main()
