"""Every transformation in optax is refused, or trains about as well as it does on a dense table."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from jaxops import update_rows
from tests.support.matrix_cases import normal
from tests.tables.cases import dense_step

pytestmark = [pytest.mark.optimize(False), pytest.mark.usefixtures("cpu")]

SGD = optax.sgd(0.1)
START, TARGET = normal(32, 4, seed=1), normal(32, 4, seed=2)
BATCHES = np.random.default_rng(0).integers(len(START), size=(400, 8))
START, TARGET = (x - x.mean(1, keepdims=True) for x in (START, TARGET))  # For `centralize`.

# What the factories require, by the argument's name.
ARGUMENTS = {
    **dict.fromkeys(["inner", "opt", "optimizer", "base_optimizer", "fast_optimizer", "tx"], SGD),
    **dict.fromkeys(["clipping", "l2_norm_clip", "max_delta", "max_norm", "threshold"], 1.0),
    **dict.fromkeys(["every_k_schedule", "max_consecutive_errors", "sync_period"], 2),
    **dict.fromkeys(["max_backtracking_steps", "max_linesearch_steps"], 3),
    **dict.fromkeys(["decay", "gamma", "slow_step_size", "step_size"], 0.5),
    **dict.fromkeys(["eta", "learning_rate", "noise_multiplier"], 0.1),
    "adv_optimizer": optax.chain(contrib.normalize(), optax.sgd(0.01)),
    "freeze_mask": False,
    "mask": True,
    "measure": optax.tree.norm,
    "measure_name": "norm",
    "measures": {"norm": optax.tree.norm},
    "param_labels": "table",
    "seed": 0,
    "should_transform_fn": lambda step: step % 2 == 0,
    "transforms": {"table": SGD, "other": optax.adam(0.1)},
}

REFUSED = {
    "row-wise state": """
        adafactor galore lbfgs scale_by_factored_rms scale_by_galore scale_by_lbfgs scale_by_sm3 sm3
    """,
    "each gradient at once": "MultiSteps apply_every",
    "number of rows": """
        adaptive_grad_clip clip_by_block_rms differentially_private_aggregate dpsgd muon
        scale_by_muon scale_by_param_block_rms
    """,
    "total over the table": """
        dadapt_adamw dog dowg mechanize momo momo_adam prodigy scale_by_distance_over_gradients
    """,
    "total over the table's weights": "scale_by_param_block_norm",
    "one copy of the table": "sam schedule_free schedule_free_adamw schedule_free_sgd",
    "first step only": "acprop adan scale_by_acprop scale_by_adan",
    "one array": "lookahead",
    "a state like that from tx.init": "monitor",
    # These would call the loss on the whole table.
    "value_fn": "scale_by_backtracking_linesearch scale_by_zoom_linesearch",
    "obj_fn": "hutchinson_estimator_diag_hessian sophia",
}
REASONS = {name: reason for reason, names in REFUSED.items() for name in names.split()}

# Each at a rate that suits the dense step.
OPTIMIZERS = {
    **{
        name: {}
        for name in """
            adabelief adam adamax adamaxw adamw ademamix adopt amsgrad cocob fromage madgrad nadam
            nadamw noisy_sgd novograd optimistic_adam optimistic_adam_v2
            optimistic_gradient_descent polyak_sgd radam rmsprop rprop sgd sign_sgd yogi
        """.split()  # noqa: SIM905
    },
    "adadelta": {"learning_rate": 10.0},
    "adagrad": {"learning_rate": 1.0},
    "lamb": {"learning_rate": 0.03},
    "lars": {"learning_rate": 10.0},
    "lion": {"learning_rate": 0.03},
    "signum": {"learning_rate": 0.03},
    "simplified_ademamix": {"learning_rate": 0.01, "b1": 0.9},
}

# What is not an optimizer by itself is trained as part of one.
IN_CHAINS = [
    "add_decayed_weights centralize clip clip_by_global_norm add_noise ema identity sgd",
    "masked snapshot zero_nans",
]
WRAPPERS = """
    apply_if_finite flatten multi_transform partition selective_transform split_real_and_imaginary
    with_extra_args_support
"""
IN_OPTIMIZERS = {
    **{f"scale_by_{name}": name for name in OPTIMIZERS},
    "scale_by_belief": "adabelief",
    "scale_by_learning_rate": "sgd",
    "scale_by_optimistic_gradient": "optimistic_gradient_descent",
    "scale_by_polyak": "polyak_sgd",
    "scale_by_rms": "rmsprop",
    "scale_by_rss": "adagrad",
    "scale_by_sign": "sign_sgd",
    "scale_by_trust_ratio": "lamb",
    "trace": "lars",
}
OTHERS = {
    "chain inject_hyperparams named_chain scale_by_schedule scale_by_stddev": lambda: (
        optax.named_chain(
            ("centered", optax.chain(optax.scale_by_stddev())),
            ("decayed", optax.scale_by_schedule(optax.cosine_decay_schedule(1.0, 400))),
            ("rate", optax.inject_hyperparams(optax.sgd)(0.1)),
        )
    ),
    "normalize normalize_by_update_norm scale conditionally_mask": lambda: optax.chain(
        *map(build, ["normalize", "normalize_by_update_norm"]),
        optax.scale(5.0),
        build("conditionally_mask"),
    ),
    "reduce_on_plateau": lambda: optax.chain(SGD, contrib.reduce_on_plateau(accumulation_size=9)),
    "conditionally_transform freeze keep_params_nonnegative set_to_zero": lambda: optax.chain(
        SGD,
        optax.freeze(False),
        optax.conditionally_transform(optax.keep_params_nonnegative(), lambda step: step < 9),
        optax.conditionally_transform(optax.set_to_zero(), lambda step: step % 3 == 0),
    ),
}
# Records, aliases and helpers. For `stateless`, see test_update_hand_written.py.
NOT_TRANSFORMATIONS = """
    GradientTransformation GradientTransformationExtraArgs WrappedSchedule bias_correction
    inject_stateful_hyperparams matrix_inverse_pth_root measure_with_ema schedule_free_eval_params
    stateless stateless_with_tree_map update_infinity_moment update_moment
    update_moment_per_elem_norm
"""


def may_be_a_transformation(value):
    if inspect.isclass(value):
        return hasattr(value, "update")
    if not inspect.isroutine(getattr(value, "func", value)) and not hasattr(value, "lower"):
        return False
    if value.__module__.startswith("optax.losses"):
        return False
    result = inspect.signature(value).return_annotation
    return result is inspect.Signature.empty or "Transformation" in str(result)


FACTORIES = {
    name: value
    for module in (optax, contrib)
    for name, value in vars(module).items()
    if not name.startswith("_") and may_be_a_transformation(value)
}


def installed(names):
    """Older releases of optax lack a few."""
    return [name for name in names if name in FACTORIES]


def build(name):
    parameters = inspect.signature(FACTORIES[name]).parameters
    required = {key: ARGUMENTS[key] for key, p in parameters.items() if p.default is p.empty}
    optional = {"key": 0, "weight_dimension_numbers": contrib.MuonDimensionNumbers()}
    optional = {key: value for key, value in optional.items() if key in parameters}
    return FACTORIES[name](**required | optional | OPTIMIZERS.get(name, {}))


def final_losses(tx):
    """Of the row-sparse step and of the dense one, on a quadratic and with the same batches."""

    def step(both, ids):
        def gradient(table):
            errors = table[ids] - jnp.asarray(TARGET)[ids]
            return errors, {"value": jnp.sum(errors**2) / 2}

        sparse, dense = both
        row_grads, extra_args = gradient(sparse[0])
        sparse = update_rows(tx, *sparse, ids, row_grads, extra_args=extra_args)
        row_grads, extra_args = gradient(dense[0])
        grads = jnp.zeros_like(START).at[ids].add(row_grads)
        return (sparse, dense_step(tx, *dense, grads, **extra_args)), None

    tx = optax.with_extra_args_support(tx)
    both, _ = jax.jit(lambda: jax.lax.scan(step, ((START, tx.init(START)),) * 2, BATCHES))()
    return [np.mean((np.asarray(table) - TARGET) ** 2) for table, _ in both]


def assert_trains(tx):
    sparse, dense = final_losses(tx) / np.mean((START - TARGET) ** 2)
    assert sparse < 0.1
    assert sparse < 2 * dense + 0.02


def test_every_transformation_in_optax_is_classified():
    texts = [*IN_CHAINS, *OTHERS, WRAPPERS, NOT_TRANSFORMATIONS]
    classified = {*REASONS, *OPTIMIZERS, *IN_OPTIMIZERS, *" ".join(texts).split()}
    assert FACTORIES.keys() - classified == set()
    assert {"adam", "dog", "nadam", "MultiSteps"} <= FACTORIES.keys()


@pytest.mark.filterwarnings("ignore:.seed. is deprecated:DeprecationWarning")
@pytest.mark.parametrize("name", installed(REASONS))
def test_refused(name):
    tx, extra_args = build(name), {"value": 1.0} if name.startswith("momo") else {}
    with pytest.raises(TypeError if REASONS[name] == "value_fn" else ValueError) as error:
        jax.eval_shape(
            lambda x: update_rows(tx, x, tx.init(x), [1], x[:1], extra_args=extra_args), START
        )
    assert REASONS[name] in str(error.value)


@pytest.mark.filterwarnings("ignore:.*optimistic_adam:DeprecationWarning")
@pytest.mark.parametrize("name", installed(OPTIMIZERS))
@pytest.mark.version_independent(except_for=r"\[(adamw|lamb|noisy_sgd|polyak_sgd|radam)\]")
def test_an_optimizer_trains_about_as_well_as_dense(name):
    assert_trains(build(name))


@pytest.mark.parametrize("names", IN_CHAINS)
def test_a_chain_trains_about_as_well_as_dense(names):
    assert_trains(optax.chain(*map(build, installed(names.split()))))


def test_wrappers_train_about_as_well_as_dense():
    """Each wraps SGD, which scales by -0.1."""
    undo = optax.scale(-10.0)
    parts = [part for name in installed(WRAPPERS.split()) for part in (build(name), undo)]
    assert_trains(optax.chain(*parts, SGD))


@pytest.mark.parametrize("names", OTHERS)
@pytest.mark.version_independent
def test_the_others_train_about_as_well_as_dense(names):
    assert_trains(OTHERS[names]())
