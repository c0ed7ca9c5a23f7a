"""The part of vLLM's server that a sampler uses, written from reading vLLM 0.36's source.

It runs transformers and peft, one whole sequence for each token.
"""

import copy
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from peft import PeftModel

# What a model's generation_config can make the default of every request.
_MODEL_DEFAULTS = {"top_k": 3, "temperature": 0.6}
_COMPLETION_FIELDS = {
    *("model", "prompt", "seed", "max_tokens", "temperature", "top_k", "top_p", "min_p", "stop"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "logprobs"),
    *("stop_token_ids", "ignore_eos", "skip_special_tokens", "return_token_ids"),
}


class Refusal(Exception):
    pass


class MockVLLM:
    def __init__(self, model, tokenizer, *, processed=True, lora_updates=True, max_model_len=4096):
        self.models, self.tokenizer = {"base": model}, tokenizer
        self.processed, self.lora_updates, self.max_model_len = (
            processed,
            lora_updates,
            max_model_len,
        )
        self.names_ever, self.completions, self.is_down = [], [], False

    def restart(self):
        self.models = {"base": self.models["base"]}

    def answer(self, path, body):
        if path == "/v1/models":
            lengths = {"base": self.max_model_len}
            return {"data": [{"id": n, "max_model_len": lengths.get(n)} for n in self.models]}
        if path == "/tokenize":
            special = body.get("add_special_tokens", True)
            return {"tokens": self.tokenizer.encode(body["prompt"], add_special_tokens=special)}
        if path == "/v1/completions":
            return {"choices": [self._complete(_MODEL_DEFAULTS | body)]}
        if not self.lora_updates or not path.endswith("_lora_adapter"):
            raise Refusal(404, "Not Found")
        if ((name := body["lora_name"]) in self.models) != (path == "/v1/unload_lora_adapter"):
            raise Refusal(400, f"the adapter {name} is loaded already, or is missing")
        if self.models.pop(name, None) is None:
            base = copy.deepcopy(self.models["base"])
            self.models[name] = PeftModel.from_pretrained(base, body["lora_path"]).eval()
            self.names_ever.append(name)
        return "Success"

    @torch.no_grad()
    def _complete(self, body):
        if body["model"] not in self.models:
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        if body.keys() - _COMPLETION_FIELDS or len(body.get("logit_bias") or ()) > 1024:
            raise Refusal(400, "an unknown field, or too many biases")
        self.completions.append(body)
        generator, tokens, log_probs = torch.Generator().manual_seed(body["seed"]), [], []
        ends = set(body.get("stop_token_ids", ()))
        ends |= set() if body.get("ignore_eos") else {self.tokenizer.eos_token_id}
        stopped = False
        while not stopped and len(tokens) < body.get("max_tokens", 16):
            raw = self.models[body["model"]](torch.tensor([body["prompt"] + tokens])).logits[0, -1]
            logits = raw.clone()
            for token, bias in (body.get("logit_bias") or {}).items():
                logits[int(token)] += max(-100, min(100, bias))
            if body["top_k"] > 0:
                logits[logits < logits.topk(body["top_k"]).values[-1]] = -torch.inf
            logits /= body["temperature"] or 1
            drawn = torch.multinomial(logits.softmax(0), 1, generator=generator)
            tokens.append(int(drawn if body["temperature"] else logits.argmax()))
            log_probs.append(float((logits if self.processed else raw).log_softmax(0)[tokens[-1]]))
            skip = body.get("skip_special_tokens", True)
            text = self.tokenizer.decode(tokens, skip_special_tokens=skip)
            stopped = tokens[-1] in ends or any(stop in text for stop in body.get("stop", ()))
        return {
            "finish_reason": "stop" if stopped else "length",
            "token_ids": tokens if body.get("return_token_ids") else None,
            "logprobs": None if body.get("logprobs") is None else {"token_logprobs": log_probs},
        }


@contextmanager
def serving(*arguments, **options):
    mock, lock = MockVLLM(*arguments, **options), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if mock.is_down:
                return
            try:
                with lock:
                    status, answer = 200, mock.answer(self.path, json.loads(data or "{}"))
            except Refusal as refusal:
                status, answer = refusal.args[0], {"error": {"message": refusal.args[1]}}
            self.send_response(status)
            self.end_headers()
            self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        mock.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield mock
        finally:
            server.shutdown()
