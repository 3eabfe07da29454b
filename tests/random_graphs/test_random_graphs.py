import sys

import numpy as np
import pytest
from support.compiled import trace
from support.processes import run_test_module

import netkiln
from netkiln import ir
from netkiln.ops.ranking import StringRanks
from netkiln.rewrite import RULES, firings
from netkiln.rewrite.engine import LOOP_RULES
from random_graphs import checks
from random_graphs.cases import Case, draw_case
from random_graphs.injection import injected
from random_graphs.networks import draw_network
from random_graphs.shrinking import shrink

forks = pytest.mark.skipif(sys.platform != "linux", reason="forks, so as to survive a crash")


def counts_of(*arguments):
    lines = run_test_module("random_graphs", *arguments, "--shrink").splitlines()
    return {name: int(count) for name, _, count in (line.rpartition(": ") for line in lines)}


@forks
@pytest.mark.parametrize(("first", "stop"), [(0, 42), pytest.param(42, 300, marks=pytest.mark.slow)])
def test_random_graphs_lie_within_their_bounds(first, stop):
    counts = counts_of(first, stop)
    skipped = sum(count for name, count in counts.items() if name.startswith("skipped a graph"))
    assert counts["compiled"] + skipped == stop - first
    assert skipped <= 0.08 * (stop - first)
    assert counts["float elements bound within 1%"] > 0.95 * counts["float elements"]


@forks
@pytest.mark.parametrize(("first", "stop"), [(0, 4), pytest.param(4, 20, marks=pytest.mark.slow)])
def test_random_networks_lie_within_their_bounds_on_any_threads(first, stop):
    counts = counts_of(first, stop, "--kind", "networks")
    assert counts["networks"] == stop - first
    assert counts["float elements bound within 1%"] > 0.8 * counts["float elements"]


@forks
@pytest.mark.slow
def test_an_error_of_one_percent_in_one_element_is_caught():
    counts = counts_of(0, 600, "--only", "injected")  # of fewer, 99% would leave room for only one miss
    assert counts["reached"] >= 300
    assert counts["caught"] >= 0.99 * counts["reached"]


@pytest.mark.parametrize(("draw", "seed"), [(draw_case, 3), (draw_network, 1)])
def test_an_injected_error_is_caught(draw, seed):
    with np.errstate(all="ignore"):
        assert injected(draw(seed))["caught"]


@pytest.mark.parametrize("refusal", [netkiln.errors.InputError, netkiln.errors.UnsupportedError])
def test_a_refusal_to_compile_a_valid_graph_is_a_fault(refusal, monkeypatch):
    def refuse(*arguments, **settings):
        raise refusal("no")

    monkeypatch.setattr("netkiln.runtime.compiler.plan", refuse)
    with pytest.raises(refusal):
        checks.compiled(Case(trace(ir.exp, x=(3,)), [{"x": np.ones(3, np.float32)}], "portable", 1, ""))


def test_a_graph_without_valid_inputs_is_counted_as_skipped():
    graph = trace(lambda x: ir.take(x, x.astype(ir.I64)), x=(2,))
    counts = checks.compiled(Case(graph, [{"x": np.float32([0, 7])}], "portable", 1, ""))
    assert counts == {
        "skipped a graph, as the reference refuses all its inputs: index _ is out of range for an axis of size _": 1
    }


def test_networks_hold_every_form_and_family_of_layers():
    cases = [draw_network(seed) for seed in range(40)]
    assert all(10 <= case.layers <= 90 for case in cases)
    assert len({case.form for case in cases}) >= 5 and any(case.state for case in cases)
    names = {node.op.name for case in cases for node in case.graph.nodes}
    assert {"conv", "conv_transpose", "concat", "resize", "attention", "lstm", "gru", "loop", "quantize"} <= names


@pytest.mark.slow
def test_every_operator_and_element_type_is_drawn_and_every_rule_fires():
    graphs = [draw_case(seed).graph for seed in range(3000)]
    nodes = [node for graph in graphs for node in graph.walk()]
    library = {kind for kind in ir.OPERATORS.values() if kind.__module__.startswith("netkiln.ops.")}
    assert library - {type(node.op) for node in nodes} <= {StringRanks}  # which only Unique's expansion makes
    assert {y.dtype for node in nodes for y in node.outputs if isinstance(y.type, ir.TensorType)} == ir.ANY
    built_in = {name for name, rule in RULES.items() if rule.build.__module__.startswith("netkiln.")}
    assert built_in | set(LOOP_RULES) <= {firing.rule for graph in graphs for firing in firings(graph, compiling=True)}


def test_shrinking_keeps_only_the_node_at_fault():
    def fails(case):
        return any(isinstance(node.op, ir.Reduce) for node in case.graph.nodes)

    cases = (case for case in map(draw_case, range(100)) if fails(case) and len(case.graph.nodes) > 12)
    case = next(case for case in cases if case.oracles[0].outputs)
    assert [node.op.name for node in shrink(case, fails).graph.nodes if node.outputs] == ["reduce"]
