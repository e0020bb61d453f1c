"""The models of `pycollective train`, and the options that set their parameters."""

import argparse
from typing import Any, NamedTuple

from pycollective._cli.arguments import UsageError, positive


class Model(NamedTuple):
    estimator: str  # its name in pycollective.train
    parameters: str  # those that options may set
    defaults: tuple[tuple[str, Any], ...] = ()  # where they differ from the estimator's


TREES = (
    "learning_rate max_leaf_nodes max_depth min_samples_leaf l2_regularization max_features "
    "max_bins early_stopping validation_fraction random_state tol max_iter"
)
MODELS = {
    "logistic": Model("LogisticRegression", "C l1_ratio class_weight fit_intercept tol max_iter"),
    "ridge": Model("Ridge", "alpha fit_intercept tol max_iter"),
    "sgd": Model(
        "SGDClassifier",
        "loss alpha l1_ratio class_weight sync staleness every compress random_state fit_intercept "
        "tol max_iter",
        (("loss", "log_loss"), ("penalty", "elasticnet"), ("l1_ratio", 0.0), ("random_state", 0)),
    ),
    "boosting": Model("HistGradientBoostingClassifier", f"class_weight {TREES}"),
    "boosting-regressor": Model("HistGradientBoostingRegressor", f"loss quantile {TREES}"),
    "kmeans": Model(
        "KMeans",
        "n_clusters init n_init balance random_state tol max_iter",
        (("random_state", 0),),
    ),
}

OPTIONS: dict[str, tuple[list[str], str, dict[str, Any]]] = {
    "C": (["-C", "--C"], "the inverse of the penalty's strength", {"type": float}),
    "alpha": (["--alpha"], "the penalty's strength", {"type": float}),
    "l1_ratio": (["--l1-ratio"], "0 for an L2 penalty, 1 for L1, or between", {"type": float}),
    "loss": (
        ["--loss"],
        "log_loss (default) or hinge; for a regression, squared_error (default), absolute_error, "
        "quantile, poisson or gamma",
        {},
    ),
    "quantile": (["--quantile"], "the level of --loss quantile", {"type": float}),
    "class_weight": (["--class-weight"], "weigh all classes alike", {"choices": ["balanced"]}),
    "fit_intercept": (["--no-intercept"], "fit no intercept", {"action": "store_false"}),
    "tol": (["--tol"], "the tolerance at which to stop", {"type": float}),
    "max_iter": (["--max-iter"], "the most iterations or epochs", {"type": positive}),
    "sync": (["--sync"], "how ranks keep together", {"choices": ["average", "async", "stale"]}),
    "staleness": (["--staleness"], "a rank's greatest lead under --sync stale", {"type": int}),
    "every": (["--every"], "a rank's rows between two exchanges", {"type": positive}),
    "compress": (
        ["--compress"],
        "what ranks send",
        {"choices": ["lz4", "float16", "bfloat16", "int8"]},
    ),
    "learning_rate": (["--learning-rate"], "each tree's factor", {"type": float}),
    "max_leaf_nodes": (["--max-leaf-nodes"], "the most leaves of a tree", {"type": positive}),
    "max_depth": (["--max-depth"], "the most splits above a leaf", {"type": positive}),
    "min_samples_leaf": (["--min-samples-leaf"], "the fewest rows of a leaf", {"type": positive}),
    "l2_regularization": (["--l2-regularization"], "the penalty on leaves", {"type": float}),
    "max_features": (["--max-features"], "the share of columns for a split", {"type": float}),
    "max_bins": (["--max-bins"], "the most bins of a column, up to 255", {"type": positive}),
    "early_stopping": (
        ["--early-stopping"],
        "default: with more than 10,000 rows",
        {"action": argparse.BooleanOptionalAction},
    ),
    "validation_fraction": (["--validation-fraction"], "the share held out", {"type": float}),
    "n_clusters": (["-k", "--n-clusters"], "default: 8", {"type": positive, "metavar": "K"}),
    "init": (["--init"], "the first centres", {"choices": ["k-means||", "k-means++", "random"]}),
    "n_init": (["--n-init"], "runs, of which the best is kept", {"type": positive}),
    "balance": (["--balance"], "move rows to faster ranks", {"action": "store_true"}),
    "random_state": (["--seed"], "default: 0", {"type": int, "metavar": "SEED"}),
}


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the model's parameters")
    for name, (flags, text, options) in OPTIONS.items():
        users = ", ".join(key for key, model in MODELS.items() if name in model.parameters.split())
        group.add_argument(*flags, dest=name, default=None, help=f"{text} ({users})", **options)


def parameters(args: argparse.Namespace) -> dict[str, Any]:
    model = MODELS[args.model]
    given = {name: value for name in OPTIONS if (value := getattr(args, name)) is not None}
    for name in given:
        if name not in model.parameters.split():
            raise UsageError(f"--model {args.model} has no {OPTIONS[name][0][-1]}.")
    if args.validation and "early_stopping" not in model.parameters:
        raise UsageError(
            f"--model {args.model} has no --validation, which stops trees. Use --test."
        )
    if args.validation and (args.early_stopping is False or args.validation_fraction is not None):
        raise UsageError("--validation excludes --no-early-stopping and --validation-fraction.")
    if "staleness" in given and given.get("sync") != "stale":
        raise UsageError("--staleness needs --sync stale.")
    if "quantile" in given and given.get("loss") != "quantile":
        raise UsageError("--quantile needs --loss quantile.")
    if (
        "quantile" in model.parameters
        and given.get("loss") == "quantile"
        and "quantile" not in given
    ):
        raise UsageError("--loss quantile needs --quantile, a level between 0 and 1 such as 0.9.")
    return {**dict(model.defaults), **given}
