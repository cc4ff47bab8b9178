"""What a model leaks about its training data, measured with shadow models.

The tests are those of Carlini et al., "Membership Inference Attacks From First Principles" (2022).
"""

from nnxfit.privacy._audit import Audit, audit_scores
from nnxfit.privacy._shadows import audit, membership_masks, random_subset, train_shadows

__all__ = ["Audit", "audit", "audit_scores", "membership_masks", "random_subset", "train_shadows"]
