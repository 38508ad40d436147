"""A run of an OpenAI Batch file, as the lines of that API's output file."""

import base64
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pipeline.parsing.answers import NO_CALLS, Answer, openai_calls, parse_answer
from pipeline.parsing.reasoning import THINK
from pipeline.prompts.openai_batch import body_of, is_chat, is_embedding, offer_of

Record = dict[str, Any]
SPELLED_BYTES = re.compile(r"bytes:((?:\\x[0-9a-f]{2})+)")


def spell_bytes(data: bytes) -> str:
    """As OpenAI names a token: by its text, or by its bytes if they are no text."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def output_lines(
    records: Iterable[Record], model: str, parse: Sequence[str] = ()
) -> Iterator[Record]:
    """`parse` is the run's key."""
    for index, group in itertools.groupby(records, lambda record: record["row_index"]):
        samples = list(group)
        custom_id = samples[0]["custom_id"]
        line = {"id": f"batch_req_{index}", "custom_id": custom_id, "response": None, "error": None}
        failed = next((sample for sample in samples if sample["error_code"]), None)
        if failed:
            yield line | {"error": {"code": failed["error_code"], "message": failed["error"]}}
        else:
            response = {"status_code": 200, "request_id": samples[0]["request_hash"]}
            yield line | {"response": response | {"body": _body(samples, model, parse)}}


def _body(samples: list[Record], model: str, parse: Sequence[str]) -> Record:
    first = samples[0]
    if is_embedding(first | {"body": first.get("body") or {}}):
        return _embeddings(samples, model)
    if first.get("url"):
        chat = is_chat(first["url"])
    else:
        body = first.get("body")
        chat = not isinstance(body, dict) or body.get("prompt") is None
    prompt_tokens = first["prompt_tokens"]
    completion_tokens = sum(sample["completion_tokens"] for sample in samples)
    return {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{first['request_hash']}",
        "object": "chat.completion" if chat else "text_completion",
        "created": 0,  # no result depends on time
        "model": model,
        "choices": [
            {"index": sample["sample_index"], "finish_reason": sample["finish_reason"]}
            | (_message(sample, _answer(sample, parse)) if chat else _text(sample))
            for sample in samples
        ],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        },
    }


def _embeddings(samples: list[Record], model: str) -> Record:
    in_base64 = body_of(samples[0]).get("encoding_format") == "base64"
    data = []
    for sample in samples:
        vector = sample["embedding"]
        if in_base64:
            vector = base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode()
        data.append({"object": "embedding", "index": sample["sample_index"], "embedding": vector})
    tokens = sum(sample["prompt_tokens"] for sample in samples)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": model, "usage": usage}


def _answer(sample: Record, parse: Sequence[str]) -> Answer:
    """A line that offers tools gets its calls, even if the run stored none."""
    if "tool_calls" in parse:
        return Answer(sample["reasoning"], sample["content"], sample["tool_calls"])
    text = sample["completion"]
    stored = Answer(None, text, None)
    # Each line has its own switches, so only `parse` saw whether its prompt began the reasoning.
    has_thought = THINK.end in text
    if "reasoning" in parse:
        stored = Answer(sample["reasoning"], sample["content"], None)
        has_thought = has_thought and stored.reasoning is not None
    offer = offer_of(sample) if sample.get("body") else NO_CALLS
    if not offer.tools or stored.content is None:  # a call in unfinished reasoning is only a plan
        return stored
    answer = parse_answer(text, THINK if has_thought else None, offer)
    return answer if answer.tool_calls else stored


def _message(sample: Record, answer: Answer) -> Record:
    def entry(token: str, logprob: float) -> Record:
        return {"token": token, "logprob": logprob, "bytes": _bytes(token)}

    logprobs = None
    if sample["token_logprobs"] is not None:
        tops = sample["top_logprobs"] or itertools.repeat([])
        content = [
            entry(token, logprob) | {"top_logprobs": [entry(t["token"], t["logprob"]) for t in top]}
            for token, logprob, top in zip(
                _tokens(sample), sample["token_logprobs"], tops, strict=False
            )
        ]
        logprobs = {"content": content}
    message: Record = {"role": "assistant", "content": answer.content}
    choice = {"message": message, "logprobs": logprobs}
    if answer.reasoning is not None:  # vLLM's name, and DeepSeek's
        message |= {"reasoning": answer.reasoning, "reasoning_content": answer.reasoning}
    if answer.tool_calls:
        origin = f"{sample['request_hash']} {sample['row_index']}"
        message["content"] = answer.content or None
        message["tool_calls"] = openai_calls(answer.tool_calls, origin)
        if sample["finish_reason"] == "stop":
            return choice | {"finish_reason": "tool_calls"}
    return choice


def _text(sample: Record) -> Record:
    logprobs = None
    if sample["token_logprobs"] is not None:
        # Backwards, so that of two tokens with one spelling the better is kept.
        tops = [
            {t["token"]: t["logprob"] for t in top[::-1]} for top in sample["top_logprobs"] or ()
        ]
        logprobs = {
            "tokens": _tokens(sample),
            "token_logprobs": sample["token_logprobs"],
            "top_logprobs": tops or None,
        }
    return {"text": sample["completion"], "logprobs": logprobs}


def _tokens(sample: Record) -> list[str]:
    """Format 1 stored no text for tokens that it reused from a run of another kind of input.
    They are named as vLLM names them with `return_tokens_as_token_ids`."""
    return sample["tokens"] or [f"token_id:{token}" for token in sample["token_ids"]]


def _bytes(token: str) -> list[int] | None:
    """None where they are not known."""
    spelled = SPELLED_BYTES.fullmatch(token)
    if spelled:
        return list(bytes.fromhex(spelled[1].replace("\\x", "")))
    if "\ufffd" in token or token.startswith("token_id:"):
        return None
    return list(token.encode())
