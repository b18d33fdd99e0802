import random
import re

import pytest

from jagslite.errors import Error, ModelSyntaxError
from jagslite.language import parse_text
from jagslite.language.extensions import validate_jags_syntax

# ‸ marks where the caret must point.
INVALID_STATEMENTS = [
    ("‸if (a > 1) { b <- 2 }", "ifelse"),
    ("a <- ‸if (b) 1 else 2", "ifelse"),
    ("a <- 1 < 2 ‸< 3", "cannot be chained"),
    ("y ~ ‸dnorm(mean = 0, sd = 1)", "cannot be named"),
    ("‸log(y) ~ dnorm(0, 1)", "left of `~`"),
    ("‸sqrt(y) <- 1", "Only the links"),
    ("a <- ifelse(b‸<-1, 1, 0)", "`< -`"),
    ("a ‸< <- 1", "arrow is broken"),
    ("a <- 1 /‸/ note", "Use `#`"),
    ("a <- x[1]‸[2]", "x[i, j]"),
    ("a <- ‸f(x)[1]", "only a name can be indexed"),
    ("a <- b ‸& c", "`&&`"),
    ("a <- d‸$x", "column"),
    ("a <- ‸2x", "To multiply"),
    ("a <- ‸1L", "no `L`"),
    ("a <- x‸²", "superscript two"),
    ("y ~ dnorm(0, 1) T(0‸)", "one comma"),
    ("y <- dnorm(0, 1) ‸T(0,)", "follow a distribution"),
    ("y ~ dnorm‸(0, 1\n  x ~ dnorm(0, 1)", "never closed"),
    ("y ~ dnorm(0, x‸[1)", "never closed"),
    ("for (i in 1:N) ‸{\n    y[i] <- 1\n  z <- 2", "never closed"),
    ("y ~ dnorm(0, 1)‸)", "closes nothing"),
    ("y ~ dnorm(0 ‸1)", "comma"),
    ("y ~ dnorm(0,‸)", "value is missing"),
    ("y ~ ‸3", "distribution must follow"),
    ("y ‸- dnorm(0, 1)", "`<-` or `~` must follow `y`"),
    ("for ‸i in 1:N { y[i] <- 1 }", "for (i in 1:N)"),
    ("For (i ‸in 1:N) { y[i] <- 1 }", "for (i in 1:N)"),
    ("data ‸{ a <- 1 }", "above `model`"),
    ("‸/* note", "comment is never closed"),
]
INVALID_FILES = [
    ("‸# nothing", "empty"),
    ("‸a <- 1", "model {"),
    ("model { a <- 1 }\n‸list(N = 1)", "pass the data separately"),
    ("model { a <- 1 }\n‸Data\nlist(N = 1)", "pass the data separately"),
    ('‸m = "model { a <- 1 }"', "R code"),
    ("model ‸<- function() { a <- 1 }", "R code"),
    ("model { a <- 1 } ‸model { b <- 1 }", "second model"),
    ("model { a <- 1 ‸} b <- 2 }", "ends the model early"),
    ("data ‸{ a <- 1\nmodel { b <- 1 }", "never closed"),
    ("code <- nimbleCode({ a <- 1 })\n‸m <- nimbleModel(code)", "R code"),
    ("model { a <- 1 }\ninits ‸{ b <- 1", "never closed"),
    ("model a;\n‸const N = 3;\n{}", "BUGS 0.5"),
    ("‸data { int N; } parameters { real a; } model {}", "Stan"),
]


@pytest.mark.parametrize(
    ("marked_text", "expected_text"),
    [(f"model {{\n  {text}\n}}", expected_text) for text, expected_text in INVALID_STATEMENTS]
    + INVALID_FILES,
)
def test_syntax_error_has_position_and_cause(marked_text, expected_text):
    with pytest.raises(ModelSyntaxError) as raised:
        validate_jags_syntax(parse_text(marked_text.replace("‸", "")))
    error, lines = raised.value, marked_text[: marked_text.index("‸")].split("\n")
    assert expected_text in f"{error.cause} {error.fix}"
    assert (error.position.line, error.position.column) == (len(lines), len(lines[-1]) + 1)
    assert str(error).startswith(f"line {len(lines)}: ")


@pytest.mark.filterwarnings("ignore::jagslite.errors.ModelWarning")
def test_mutated_model_parses_or_raises_jagslite_error(mutation_count=3000):
    tokens = re.findall(
        r"\w+|<-|\s+|.",
        "var x[2]; data { N <- 2 } model { for (i in 1:N) { y[i,] ~ dt(a, -1.5) T(0,) }\n"
        "log(a) <- !b || c^2 %*% d < 1 # note\n /* ∼ */ }",
    )
    insertions = [*tokens, *"=&|'\\$\0\r∼μ>", "if", "list", "const", "function"]
    rng, outcomes = random.Random(1), set()
    for _ in range(mutation_count):
        mutant = tokens[rng.choice([0, 0, rng.randrange(len(tokens))]) :]
        for _ in range(rng.randint(1, 4)):
            start = rng.randint(0, len(mutant))
            end = start + rng.choice([0, 1, 1, 2, 100])
            mutant[start:end] = rng.choices(insertions, k=rng.randint(0, 2))
        try:
            outcomes.add(type(parse_text("".join(mutant))).__name__)
        except Error as error:
            outcomes.add("error" if re.match(r"line \d+: .*\n.*\n +\^", str(error)) else str(error))
    assert outcomes == {"ModelTree", "error"}
