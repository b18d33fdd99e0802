import pytest

import jagslite

TEXT = """model {
  for (i in 1:4) { z[i] ~ dbern(psi)  y[i] ~ dbin(z[i] * p, 5) }
  psi ~ dunif(0, 1)  p ~ dunif(0, 1)  k ~ dcat(rep(1, 40))  w ~ dpois(k * p)  next ~ dpois(p)
}"""


@pytest.fixture(scope="module")
def plan():
    return jagslite.Model(TEXT, {"y": [0, 2, None, 1], "w": 7}, chains=1).plan


def test_explain_gives_a_line_for_every_rule_in_order(plan):
    lines = dict(line.split(": ", 1) for line in plan.explain("k").splitlines())
    assert lines["summed out (few values)"] == "not used, as it has more than 12 values"
    assert lines["enumeration"].startswith("chosen")
    assert lines["NUTS"].startswith("not tried")
    assert list(lines).index("solved") < list(lines).index("enumeration")


def test_explain_covers_forward_nodes(plan):
    assert plan.explain("next").startswith("forward: chosen")
    assert {"forward", "summed out (few values)"} == {
        line.split(":")[0] for line in plan.explain("z").splitlines() if ": chosen" in line
    }


def test_explain_suggests_a_close_name(plan):
    with pytest.raises(jagslite.UsageError, match="Did you mean `psi`"):
        plan.explain("psii")
