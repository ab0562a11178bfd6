"""The dashboard that we ship."""

import json

from tests.support.server import ROOT

DASHBOARD = json.loads((ROOT / "deploy/grafana.json").read_text())
VARIABLES = {each["name"]: each for each in DASHBOARD["templating"]["list"]}
# Each panel's title, with each of its queries.
TARGETS = [(x["title"], target) for x in DASHBOARD["panels"] for target in x.get("targets", ())]
