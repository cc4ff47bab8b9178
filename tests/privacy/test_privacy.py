from pathlib import Path

import numpy as np
import optax
import pytest
import scipy.stats
import sklearn.metrics
from helpers import Net, bare_fit, compilations

from nnxfit import load_ckpt, privacy
from nnxfit.privacy._audit import confidence, membership_tests, roc


@pytest.mark.parametrize(("models", "pkeep"), [(16, 0.5), (7, 0.5), (10, 0.35), (3, 1)])
def test_each_example_is_in_exactly_its_share_of_models(models, pkeep):
    masks = privacy.membership_masks(models, 3000, pkeep, seed=1)
    assert masks.dtype == bool and masks.shape == (models, 3000) and set(masks.sum(0)) == {int(pkeep * models)}
    np.testing.assert_allclose(masks.mean(1), int(pkeep * models) / models, atol=0.04)
    limited = privacy.membership_masks(models, 3000, pkeep, seed=1, first=100)
    np.testing.assert_array_equal(limited[:, :100], privacy.membership_masks(models, 100, pkeep, seed=1))
    assert not limited[:, 100:].any()


def test_a_random_subset_depends_on_its_seed():
    one, same, other = (privacy.random_subset(4000, 0.25, seed, first=2000) for seed in (1, 1, 2))
    assert (one == same).all() and (one != other).any() and not one[2000:].any() and 420 < one.sum() < 580


@pytest.mark.parametrize("models", [6, 16])
def test_scores_unrelated_to_membership_give_chance(models):
    random = np.random.default_rng(0)
    scores = 5 * random.standard_normal(20_000) + random.standard_normal((models, 20_000)) * random.uniform(
        0.5, 2, 20_000
    )
    for found in privacy.audit_scores(privacy.membership_masks(models, 20_000), scores).results.values():
        assert found["auc"].mean() == pytest.approx(0.5, abs=0.006) and found["tpr@0.01"].mean() < 0.013


@pytest.mark.parametrize("seed", range(3))
def test_the_figures_match_scikit_learn_with_ties(seed):
    random, masks = np.random.default_rng(seed), privacy.membership_masks(8, 900, seed=seed)
    scores = np.round(random.standard_normal(masks.shape) + masks, seed)
    found = privacy.audit_scores(masks, scores, fprs=[0.02]).results["global threshold"]
    for i, (members, evidence) in enumerate(zip(masks, scores, strict=True)):
        fpr, tpr, _ = sklearn.metrics.roc_curve(members, evidence, drop_intermediate=False)
        np.testing.assert_allclose(roc(members, evidence), (fpr, tpr))
        assert found["auc"][i] == pytest.approx(sklearn.metrics.roc_auc_score(members, evidence))
        assert found["tpr@0.02"][i] == tpr[fpr <= 0.02].max()


def test_the_online_test_is_a_ratio_of_gaussians():
    masks, (target, *scores) = (privacy.membership_masks(8, 20), np.random.default_rng(0).standard_normal((9, 20)))
    scores = np.array(scores)
    inside, outside = (
        scipy.stats.norm(x.mean(1), x.std(1, ddof=1)) for x in (scores.T[m.T].reshape(20, 4) for m in (masks, ~masks))
    )
    tests = membership_tests(target, masks, scores)
    np.testing.assert_allclose(tests["online"], inside.logpdf(target) - outside.logpdf(target))
    np.testing.assert_allclose(scipy.stats.norm.cdf(tests["offline"]), outside.cdf(target))


def test_planted_leaks_are_the_most_exposed():
    masks, scores = privacy.membership_masks(12, 500), np.random.default_rng(0).standard_normal((12, 500))
    scores[:, [7, 123]] += 9 * masks[:, [7, 123]]
    assert {index for index, _ in privacy.audit_scores(masks, scores).most_exposed(2)} == {7, 123}


def test_confidence_survives_probabilities_that_round_to_1():
    np.testing.assert_allclose(
        confidence(np.float32([[90, 0, 0], [0, 1, -200]]), np.array([0, 0])), [90 - np.log(2), -1]
    )


def test_too_little_is_said():
    masks = privacy.membership_masks(6, 400)
    audit = privacy.audit_scores(masks, np.random.default_rng(0).standard_normal(masks.shape))
    assert np.isnan(audit.results["online"]["tpr@0.001"]).all()
    assert all(
        words in str(audit) for words in ("n/a", "0.1% FPR cannot be measured", "1% FPR is noisy", "under 64 models")
    )
    with pytest.raises(ValueError, match="Too few shadow models"):
        privacy.audit(print, None, num_models=4)


@pytest.mark.slow
def test_models_that_memorise_noise_are_caught():
    random = np.random.default_rng(0)
    x, y = data = random.standard_normal((120, 6)), random.integers(3, size=120)

    def build(hparams):
        return Net(seed=hparams["seed"], width=64), optax.adam(0.03)

    job = {"num_models": 6, "num_epochs": 60, "batch_size": 16, "progress": False, "log_dir": None}
    with compilations() as compiled:
        masks, scores = privacy.train_shadows(build, data, only=[4], **job)
        audit = privacy.audit(build, data, **job)
    assert compiled.count("jit(nnxfit_steps)") == 1 and len(list(Path().glob("checkpoints/shadows/*/scores.npy"))) == 6
    assert audit.results["online, fixed variance"]["auc"].mean() > 0.75
    (folder,) = Path().glob("checkpoints/shadows/*shadow=4*_*[0-9]")
    np.testing.assert_array_equal([np.load(folder / "mask.npy"), masks[0]], [privacy.membership_masks(6, 120)[4]] * 2)
    np.testing.assert_allclose(
        [audit.scores[4], scores[0]], [confidence(load_ckpt(Net(width=64), folder)(x), y)] * 2, atol=1e-4
    )
    assert audit.plot("roc.png").axes[0].get_xscale() == "log"

    members = privacy.random_subset(120)
    own = bare_fit(
        Net(seed=9, width=64), (x[members], y[members]), None, optax.adam(0.03), num_epochs=60, batch_size=16
    ).model
    assert audit.of(own, data, members).results["online, fixed variance"]["auc"] > 0.75
