"""What the tests of every format ask of a loaded checkpoint."""

import torch
from tailrace.v1.control_pb2 import WorkerConfig

from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.model.matrices.matrix import Quantized
from tests.executor.engine.model.test_models import make_engine, run, some_prompts
from tests.tiny_models import load_reference

(PROMPT,) = some_prompts([24])


def read_weights(model):
    checkpoint = Checkpoint(WorkerConfig(model=str(model)))
    return {tensor.name: tensor.read() for tensor in checkpoint.list_tensors(lambda stage: None)}


def bits_per_weight(matrix):
    assert isinstance(matrix, Quantized)
    parts = (matrix.codes, matrix.scales, matrix.offsets)
    return 8 * sum(part.untyped_storage().nbytes() for part in parts if part is not None) / len(matrix) / matrix.inputs


def assert_same_weights(matrix, expected):
    """Scales and offsets are rounded to float16's 11 bits. A wrong code would be 4 times as far off, or more."""
    errors = (matrix.to(torch.float32) - expected).abs()
    assert (errors <= expected.abs().amax(1, keepdim=True) * 2**-10).all()


def distance(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


@torch.no_grad()
def expected_logits(folder, weights=()):
    """transformers' logits for the model in `folder`, with these weights in place of its own."""
    model = load_reference(folder)
    assert not model.load_state_dict(dict(weights), strict=False).unexpected_keys
    return model(torch.tensor([PROMPT])).logits[0]


def logits_and_info(model, **options):
    engine = make_engine(str(model), **options)
    ((_, logits, _),), _ = run(engine, [PROMPT], context={0})
    return logits, engine.info


def assert_runs(model, expected, method):
    """Plain torch only rounds the scales. The kernels also round activations to 8 bits."""
    logits, info = logits_and_info(model, kernels="torch", quantization=method)
    assert info.quantization == method and distance(logits, expected) < 0.003
    logits, info = logits_and_info(model)
    assert info.quantization == method and info.kernels != "torch" and distance(logits, expected) < 0.05
    return info
