"""What to do about a comparison by checks."""

import shlex
from collections.abc import Iterator, Mapping

from lapa2_ext.comparison.runs import PLAIN, REPEATED, Run


def best_of(runs: Mapping[str, Run]) -> str:
    """Of the settings that steer. On a tie, the first wins."""
    return max((name for name in runs if name not in (PLAIN, REPEATED)), key=lambda x: runs[x].good)


def checks_of(run: Run) -> list[str]:
    return [*dict.fromkeys(name for reply in run.replies for name in reply.checks)]


def advice_on(runs: Mapping[str, Run], has_drifted: bool, to_paste: str) -> list[str]:
    """`to_paste` selects the best setting."""
    plain, repeated, ours = (runs[name] for name in (PLAIN, REPEATED, best_of(runs)))
    if plain.good == len(plain.replies):
        lines = ["None of the settings helps: the checks already hold in every reply."]
        drift = "Rules fail after turns that ignore them, so try --drift (in Python, drift=True)."
        return lines + [drift] * (not has_drifted)
    helps = ours.good > plain.good
    lines = [f"Recommended: {to_paste}" if helps else "None of the settings helps here."]
    if helps and ours.required:
        lines.append(
            "It also uses require, which the baselines do not, so its lead comes from both."
        )
    if helps and ours.figures["checks_sound_interval"][0] * len(ours.replies) <= plain.good:
        lines.append("Its lead could be chance; more chats would tell.")
    if repeated.good > max(ours.good, plain.good):
        lines.append("Repeating the rule after the question did better, and needs no steering.")
    for check in checks_of(plain) if helps else ():
        (before, count), (after, _) = plain.passed(check), ours.passed(check)
        if after < before:
            lines.append(f"It harms {check}, which holds in {after} of {count}, against {before}.")
    return [*lines, *_remedies(runs, ours if helps else plain, helps, has_drifted)]


def _failing(run: Run) -> list[str]:
    return [x for x in checks_of(run) if run.passed(x)[0] < run.passed(x)[1]]


def _remedies(
    runs: Mapping[str, Run], chosen: Run, helps: bool, has_drifted: bool
) -> Iterator[str]:
    """For what still fails under the `chosen` run."""
    failing = _failing(chosen)
    for check in failing:
        kind, _, text = check.partition(":")
        if kind.strip().lower() == "never":
            flag = shlex.join(["--never", text.strip()])
            yield f"Steering cannot keep a text out, but {flag} (in Python, never=) bans it."
    best = runs[best_of(runs)]
    if any(check not in best.required for check in failing):
        yield "To mend the replies that fail, give the checks as --require (in Python, require=)."
    if any(check in best.required for check in _failing(best)):
        yield "Some replies fail even with require, so raise its tries, or give a fallback."
    if cut := sum(x.is_cut and not x.verdict.is_good for x in chosen.replies):
        yield f"The token limit cut off {cut} of the failing replies; try more --max-new-tokens."
    if helps:
        return
    yield "To try next:"
    if best.figures["sound"] < runs[PLAIN].figures["sound"]:
        yield "- Steering made replies unsound, so try a lower --boost, such as 0.3."
    yield "- Run `lapa2 explain` on a failing chat, to see whether the rule has any effect."
    if has_drifted:
        yield "- Compare without --drift. Steering cannot teach a rule that fails on a first turn."
    yield "- Give two or three turns that keep the rule, with --examples."
    yield "- Say what to do in one short sentence, and boost only that with --span."
    yield "- Try `lapa2 calibrate` on this model, or a larger model."
