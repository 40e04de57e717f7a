"""`ppfleetx serve`, by the tokens that it computes."""

import json
import threading
from http.client import HTTPConnection

import pytest

pytest.importorskip("fastapi")

from ppfleetx.cli.main import main
from ppfleetx.serving.server import Server
from tests.support.decoding import FIXTURES, counting


@pytest.mark.timeout(120)
@pytest.mark.parametrize("flags, second_turn", [([], 4), (["--quantize", "int8"], 4), (["--prefix-cache-gb", "0"], 35)])
def test_a_prompt_is_computed_once_for_all_choices_and_later_turns(monkeypatch, flags, second_turn):
    run = Server.run

    def ask(port, prompt, **more):
        body = {"model": "model", "prompt": prompt, "max_tokens": 2, "ignore_eos": True, **more}
        client = HTTPConnection("127.0.0.1", port, timeout=60)
        client.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        with client.getresponse() as reply:
            choices = json.load(reply)["choices"]
        client.close()
        return choices[-1]["token_ids"]

    def converse(server, listener):
        thread = threading.Thread(target=run, args=(server, listener), daemon=True)
        thread.start()
        try:
            port, prompt = listener.getsockname()[1], list(range(30))
            ask(port, [*prompt, *ask(port, prompt, n=3), 7, 8, 9])
        finally:
            server.stop()
            thread.join(60)
        raise SystemExit

    monkeypatch.setattr(Server, "run", converse)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with counting() as counts, pytest.raises(SystemExit):
        main(["serve", str(FIXTURES / "qwen2/model"), "--port", "0", *flags])
    assert counts == [30, 3, second_turn, 1]
