"""The server's side of agreeing on columns, classes and scaling. It sees no site's rows, nor any one's sums."""

from collections.abc import Iterable
from pathlib import Path

from fedweave.core.files import read_json, write_bytes, write_json
from fedweave.deploy import protocol as says
from fedweave.deploy.form import Agreement, merged
from fedweave.deploy.mail import Mail, Unanswered
from fedweave.deploy.plan import Plan
from fedweave.deploy.protocol import Letter
from fedweave.deploy.totals import fewest_founders, unmasked


def agreement_of(plan: Plan, mail: Mail, state: Path) -> Agreement:
    """Each step is kept, since a site gives its sums for one form and one set of founders only."""
    if (file := state / "agreement.json").exists():
        return Agreement.model_validate(read_json(file))
    if not (draft := state / "survey.json").exists():
        write_json(draft, _described(plan, mail))
    survey, replies = read_json(draft), {}
    if not plan.experiment.data.private:
        request = says.AddUp.model_validate({key: survey[key] for key in ("form", "founders")})
        mail.gather(founders := [plan.roster.names[at] for at in request.founders], len(founders), "the first sites")
        replies = _from_each(mail, founders, request, says.Masked)
    try:
        totals = unmasked({name: reply.content for name, reply in replies.items()}) if replies else []
        agreement = Agreement(form=survey["form"], totals=tuple(totals), rows=survey["rows"])
        plan.materials(agreement)  # refuses one that makes no model, before it is kept
    except ValueError as error:
        if not replies:
            draft.unlink()
        raise ValueError(
            f"{error}{'. Sites give their totals once, so prepare a new federation' * bool(replies)}"
        ) from error
    write_bytes(file, agreement.model_dump_json().encode())
    return agreement


def _described(plan: Plan, mail: Mail) -> dict[str, object]:
    names, experiment, least = plan.roster.names, plan.experiment, mail.patience.min_sites
    trainers = [names[at] for at in plan.trainers]
    if least and least > len(names):
        raise ValueError(f"--min-sites is {least:,}, and the federation has {len(names):,}")
    if least and least < len(names) and experiment.method.local.protects_records:
        raise ValueError("dp-sgd plans its noise from every site's size, so all must be there at the start")
    mail.gather(names, least or len(names), "sites", mail.patience.grace)
    mail.gather(trainers, 1 if experiment.data.private else fewest_founders(len(trainers)), "sites that train")
    present = names if least is None else [name for name in names if name in mail.online()]
    replies = _from_each(mail, present, says.Describe(), says.Described)
    try:
        form = merged(
            {name: each.form for name, each in replies.items()}, plan.roster.classes, experiment.data.match_case
        )
        if (
            form.inputs == "table"
            and plan.fits_inputs
            and not any(each.categories or each.kind in ("number", "date") for each in form.columns)
        ):
            raise ValueError(f"no column has numbers, or a category that {plan.roster.least_rows} rows of a site share")
    except ValueError as error:
        raise ValueError(f"{error}. A site that mends its file must then join again") from error
    founders = [at for at in plan.trainers if names[at] in replies]
    rows = {str(at): size for at in founders if (size := replies[names[at]].rows)}
    return {"form": form.model_dump(mode="json"), "founders": founders, "rows": rows}


def _from_each[Reply: Letter](mail: Mail, names: Iterable[str], letter: Letter, kind: type[Reply]) -> dict[str, Reply]:
    letters, replies = {name: mail.send(name, letter, insists=True) for name in names}, {}
    for name, sent in letters.items():
        try:
            replies[name] = mail.reply(sent, kind)
        except (Unanswered, ValueError) as error:
            raise ValueError(f"the site {name} cannot take part: {error}") from None
    return replies
