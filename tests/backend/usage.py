"""Programs that use each built sample, and fail unless it gives the right answer."""

USE_SCALED_ADD = """
from scaled_add import scaled_add
import torch
x, y = torch.arange(12.0).reshape(3, 4).t(), torch.ones(4, 3)
assert torch.equal(scaled_add(2, x, y), 2 * x + y)
try:
    scaled_add(2, x, y[0])
    raise SystemExit("a wrong shape was accepted")
except RuntimeError as error:
    assert "same shape" in str(error)
"""

USE_CLIPPED = """
from clipped import clip_norm
import torch
assert clip_norm(torch.tensor([6.0, 8.0]), 5).tolist() == [3, 4]
"""

USE_STORE = """
import store_binding, torch
store = torch.distributed.HashStore()
store.add("key", 41)
assert store_binding.add(store, "key") == 42
"""

USE_SOFTENED = """
import softened, torch
x = torch.tensor([[-2.0, 0.5], [3.0, 1.0]]).t()
assert torch.equal(softened.shrink(x, 1.0), torch.nn.functional.softshrink(x, 1.0))
"""

USE_RUNNING_MEAN = """
import running_mean, torch
assert running_mean.of(torch.tensor([2.0, 4.0, 9.0])).tolist() == [2, 3, 5]
"""
