import numpy as np
import pytest

from examples.bias_variance import CRITIC, GAMMA, STATES, TRANSITIONS, TRUE_VALUES, sweep


@pytest.fixture(scope="module")
def sweeps(client):
    return sweep(client, walkers=256, seed=0)


@pytest.mark.parametrize("name", ["by_lambda", "by_horizon"])
def test_bias_falls_and_variance_rises(sweeps, name):
    errors = [error for _, error in sorted(getattr(sweeps, name).items())]
    squared_bias, variance = np.transpose(errors)
    assert (np.diff(squared_bias) < 0).all()
    assert (np.diff(variance) > 0).all()


def test_the_least_squared_error_lies_between_the_extremes(sweeps):
    assert 0 < min(sweeps.by_lambda, key=lambda lam: sweeps.by_lambda[lam].squared) < 1


def test_the_measured_bias_is_the_exact_one(sweeps):
    # GAE bootstraps k steps past s' with weight γ(1 − λ)(γλ)^k, and the walk visits states evenly.
    for lam, error in sweeps.by_lambda.items():
        spread = np.linalg.solve(np.eye(STATES) - GAMMA * lam * TRANSITIONS, CRITIC - TRUE_VALUES)
        exact = np.sqrt(np.mean((GAMMA * (1 - lam) * spread) ** 2))
        assert np.sqrt(error.squared_bias) == pytest.approx(exact, abs=0.15)


def test_shorter_chunks_add_more_bias(sweeps):
    squared_bias = [error.squared_bias for _, error in sorted(sweeps.chunked.items())]
    assert (np.diff([*squared_bias, sweeps.uncut.squared_bias]) < 0).all()
    assert sweeps.chunked[1] == pytest.approx(sweeps.by_lambda[0])


def test_a_stream_removes_what_chunks_add(sweeps):
    for steps, chunked in sweeps.chunked.items():
        assert chunked.squared_bias > 1.1 * sweeps.uncut.squared_bias
        assert sweeps.streamed[steps] == pytest.approx(sweeps.uncut, rel=1e-9)


def test_it_prints_its_tables_and_draws_them(server, start_example, tmp_path):
    run = start_example("bias_variance", "--target", server.address, "--walkers", 16)
    output, errors = run.communicate()
    assert run.returncode == 0, errors
    assert output.count("squared error") == 4
    assert [path.name for path in tmp_path.iterdir()] == ["bias_variance.png"]
