"""What any schedule of a `PagedExecutor` must give."""

from collections import defaultdict

from engine import draws
from tests.support.doubles import next_token


def alone(request, sample, limits):
    params, tokens = request.params, list(request.prompt)
    stream, end = draws.stream(request.seed, sample), len(tokens) + params.max_tokens
    while len(tokens) < min(end, limits.max_model_len):
        tokens.append(next_token(tokens, stream, limits.vocab_size))
        if tokens[-1] in params.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


def completions(outputs):
    found = defaultdict(list)
    for output in outputs:
        found[output.request_id, output.sample].append(output.token)
    return found


def assert_nothing_is_held(engine):
    """But for the prefixes of the last sequence, which stay pinned for any that follow."""
    engine.scheduler._pins.release()
    assert engine.scheduler.caches.slabs.free == engine.limits.num_slabs
