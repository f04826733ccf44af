"""What the sparse and table operations compile to: kernels, memory, exports and shardings."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxops
from tests.support.programs import compilations, quick_jit
from tests.support.sparse import assert_close, make_case, normal

pytestmark = pytest.mark.optimize(False)

KERNEL = "jaxops_sparse_"


def everything(floats, s, ids, implementation=None):
    """`x` [B, V] and `ids` [B, L] have a batch axis. `s` is [V, V]."""
    table, x, data, weights = floats
    s, options = jaxops.CSR(data, s.indices, s.indptr, s.shape), {"implementation": implementation}
    pooled = jaxops.embedding_bag(table, ids, weights=weights, combiner="mean", **options)
    return (
        pooled,
        jaxops.embedding_lookup(table, ids[:, 0]),
        jaxops.embedding_scatter_add(table, ids[:, 1], pooled, **options),
        jaxops.sparse_matmul(x, s, **options),
        jaxops.sparse_matmul(s, table, **options),
        jaxops.sampled_matmul(table, table.T, s, **options).data,
        jaxops.sparse_add_stored(s, table[:, :1]).data,
    )


def with_gradients(floats, *args, function=everything, **options):
    results, pullback = jax.vjp(lambda floats: function(floats, *args, **options), floats)
    return results, pullback(results)


def example():
    case = make_case(0, (6, 6), junk=0)
    table, x, weights = normal(0, (6, 2), (4, 6), (4, 3))
    return (
        (table, x, case.data, weights),
        case.csr(),
        np.arange(12, dtype=np.int32).reshape(4, 3) % 7 - 1,
    )


@pytest.fixture(scope="module")
def expected():
    return quick_jit(with_gradients)(*example())


def test_explain_lists_each_call_once_and_derivatives_keep_the_kernel(simd):
    choices = [(c.op, c.implementation) for c in jaxops.explain(with_gradients, *example())]
    assert choices == [
        ("embedding_bag", "simd"),
        ("embedding_lookup", "xla"),
        ("embedding_scatter_add", "xla"),
        *[("sparse_matmul", "simd")] * 2,
        ("sampled_matmul", "simd"),
        ("sparse_add_stored", "xla"),
    ]
    (table, *_), s, _ = example()
    hessian = jax.jit(jax.hessian(jax.checkpoint(lambda x, s: jnp.sum((s @ x) ** 2))))
    text = hessian.lower(table, s).as_text()
    assert KERNEL in text
    assert "stablehlo.scatter" not in text


def test_explain_names_the_kernel_of_a_look_ups_derivative(simd):
    def loss(table):
        return jnp.sum(jaxops.embedding_lookup(table, [1, 1]) ** 2)

    table = jnp.ones((3, 2), jnp.bfloat16)
    for function, expected in (loss, "xla"), (jax.grad(loss), "simd"), (jax.hessian(loss), "simd"):
        assert [c[:2] for c in jaxops.explain(function, table)] == [("embedding_lookup", expected)]


def test_a_gradient_saves_no_empty_array():
    """One that passes from one `shard_map` to another crashes jax 0.11.2's compiler."""
    (table, *_), s, ids = example()
    pattern = jaxops.CSR(None, s.indices, s.indptr, s.shape)

    def run(table):
        return (
            jaxops.embedding_lookup(table, ids),
            jaxops.embedding_bag(table, ids),
            pattern @ table,
        )

    saved = jax.tree.leaves(jax.eval_shape(lambda table: jax.vjp(run, table)[1], table))
    assert min(x.size for x in saved) > 0


def test_a_gradient_of_a_vmap_over_ids_builds_one_gradient_of_the_table(implementation):
    def pool(table, ids):
        return jaxops.embedding_bag(table, ids, implementation=implementation)

    grad = jax.jit(jax.grad(lambda table, ids: jax.vmap(pool, (None, 0))(table, ids).sum()))
    text = grad.lower(np.ones((1009, 2), np.float32), np.ones((7, 3), np.int32)).as_text()
    assert set(re.findall(r"tensor<([\dx]*(?:1009|7063)x[\dx]*)f32", text)) == {"1009x2x"}


@pytest.mark.optimize(True)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8])
def test_a_few_ids_cause_no_copy_of_a_table(dtype, simd):
    def pool(tables, ids):
        mean = jaxops.embedding_bag(tables[0], ids, combiner="mean")
        return mean, jax.vmap(jaxops.embedding_bag, (0, None))(tables[1], ids)

    tables = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(10**5, 8), (2, 10**5, 8)]]
    compiled = jax.jit(pool).lower(tables, np.ones((4, 3), np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**5


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_no_array_of_entries_times_width(dtype, implementation):
    rows, entries, width, batch = 500, 100_000, 96, 400
    shapes = (rows, width), (batch, rows), (entries,), (batch, entries // batch)
    floats = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    s = jaxops.CSR(None, np.zeros(entries, int), np.zeros(rows + 1, int), (rows, rows))
    ids = jax.ShapeDtypeStruct(shapes[3], np.int32)
    function = jax.jit(with_gradients, static_argnames="implementation")
    traced = function.trace(floats, s, ids, implementation=implementation)
    text = traced.lower().as_text()
    sizes = [math.prod(map(int, s.split("x"))) for s in re.findall(r"tensor<([\dx]+)x\D", text)]
    assert max(sizes) == batch * rows


def test_a_second_eager_call_compiles_nothing():
    def call():
        (table, *_), s, ids = example()
        return s @ table, jaxops.embedding_bag(table, ids), jaxops.embedding_lookup(table, ids)

    call()
    with compilations() as events:
        call()
    assert events == []


def test_an_export_with_a_symbolic_batch_runs_without_the_kernel(expected):
    floats, s, ids = example()
    specs = jax.export.symbolic_args_specs((floats, ids), ((None, "b, _", None, "b, _"), "b, _"))
    exported = jax.export.export(jax.jit(lambda floats, ids: everything(floats, s, ids)))(*specs)
    assert KERNEL not in exported.mlir_module()
    jax.tree.map(assert_close, quick_jit(exported.call)(floats, ids), expected[0])


def test_a_sparse_argument_survives_serialization():
    (table, *_), s, _ = example()
    exported = jax.export.export(jax.jit(jaxops.sparse_matmul))(s.T, table)
    restored = jax.export.deserialize(exported.serialize())
    assert_close(restored.call(s.T, table), s.to_scipy().T @ table)


def test_a_serialized_sparse_matrix_may_have_any_number_of_rows():
    (table, *_), s, _ = example()
    open_sizes = jaxops.CSR._of(s.shape, ("capacity", "capacity", "rows + 1"))
    specs = jax.export.symbolic_args_specs((s, table), (open_sizes, None))
    exported = jax.export.export(jax.jit(lambda s, table: (s @ table, s.T)))(*specs)
    restored = jax.export.deserialize(exported.serialize())
    for dense in np.eye(3, 6, 1, "f4"), np.tri(5, 6, 0, "f4"):
        product, transposed = restored.call(jaxops.CSR.fromdense(dense), table)
        assert_close(product, dense @ table)
        assert_close(transposed.to_scipy().toarray(), dense.T)


def test_a_symbolic_number_of_columns_is_refused_by_name():
    build = jax.jit(lambda dense: jaxops.CSR.fromdense(dense, capacity=4))
    exported = jax.export.export(build)(*jax.export.symbolic_args_specs((jnp.eye(2),), "2, n"))
    with pytest.raises(ValueError, match=r"fixed number of columns.* got n; pass data"):
        exported.serialize()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch(axis_type, expected, simd):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",), axis_types=(axis_type,))
    specs = (jax.P(), jax.P("data"), jax.P(), jax.P("data")), jax.P(), jax.P("data")
    args = jax.device_put(example(), jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    with jax.set_mesh(mesh):
        jax.tree.map(assert_close, quick_jit(with_gradients)(*args), expected)
        (table, x, *_), s, ids = args
        forward = quick_jit(lambda table, ids, x, s: (jaxops.embedding_bag(table, ids), x @ s))
        text = forward.lower(table, ids, x, s).compile().as_text()
    assert KERNEL in text
    assert "all-gather" not in text


def test_operands_sharded_along_other_explicit_axes():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("a",), axis_types=(AxisType.Explicit,))

    @quick_jit
    def run(table, ids):
        s = jaxops.sparse_add_stored(jaxops.CSR.fromdense(table, capacity=8), table)
        return jaxops.embedding_lookup(table, ids), s.tocsc().todense(), jaxops.sparse_top_k(s, 1)

    args = *normal(0, (4, 2)), np.array([3, -1])
    expected = run(*args)
    with jax.set_mesh(mesh):
        found = run(*jax.device_put(args, (jax.P(None, "a"), jax.P("a"))))
    jax.tree.map(assert_close, found, expected)
