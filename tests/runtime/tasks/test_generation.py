"""Generated text and Whisper's transcripts against transformers', through OpenAI's SDK and LangChain."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pydantic
import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import snapshot_download
from langchain_openai import ChatOpenAI, OpenAI

from modelpool.runtime import InvalidInputError, load
from modelpool.runtime.tasks.completion import Completion
from modelpool.service import Client
from support import tiny_hub
from support.samples import as_wav, recording
from support.server import assert_error, eventually, run_cli, serving

CHAT, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
SUBJECTS = ["the sea", "Zürich", "a prime number", "東京", "rain 🌧️"]
FORMS = ["Tell me about {}.", "Write a poem on {}.", "List five facts about {}.", "Explain {} to a child. " * 30]
PROMPTS = [form.replace("{}", subject) for subject in SUBJECTS for form in FORMS]
SHOUT = """
def before(text: str) -> dict:
    return {"prompt": [text.upper()], "max_tokens": 12}
"""


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def tiny(folder):
    """Its tokens are single bytes, and its weights are random, so it writes many broken characters."""
    original, export = folder / "originals/generator", folder / "generators/tiny"
    if not export.exists():
        tiny_hub.save("generator", original)
        assert (done := run_cli("export", original, "-o", export / "1")).returncode == 0, done.stderr
        (folder / "generators/shout").mkdir()
        (folder / "generators/shout/1").symlink_to(export / "1")
        (folder / "generators/shout/handler.py").write_text(SHOUT)
    return original


@pytest.fixture(scope="module")
def server(folder, tiny):
    sources = f"chat=hf://{CHAT}", f"hf://{WHISPER}", folder / "generators"
    with serving(*sources, "--cache-dir", folder / "cache", "--timeout", 300, "--trust-models", wait=600) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)


def chat(client, text, model="chat", **options):
    reply = client.chat.completions.create(model=model, messages=user(text), **{"max_tokens": 24} | options)
    if options.get("stream"):
        return "".join(part.choices[0].delta.content or "" for part in reply)
    return reply.choices[0].message.content


@torch.no_grad()
def greedy(source, texts, tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    inputs = tokenizer.apply_chat_template(
        [*map(user, texts)], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    return tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_greedy_text_equals_transformers_alone_and_with_eight_at_once(request, server, client):
    prompts = PROMPTS if request.config.getoption("--every-model") else PROMPTS[::5] + PROMPTS[1::8] + PROMPTS[2:3]
    expected, alone = greedy(CHAT, prompts, 64), len(prompts) if prompts is PROMPTS else 2
    assert [chat(client, text, max_tokens=64) for text in prompts[:alone]] == expected[:alone]
    with ThreadPoolExecutor(8) as threads:
        assert [*threads.map(lambda text: chat(client, text, max_tokens=64, stream=True), prompts)] == expected
    assert server.meta("chat")["pool"]["largest_batch"] > 4


def test_no_character_is_split_between_events(client, tiny):
    texts = ["a", "é", "東京", "rain 🌧️", "b c", "zz"]
    expected = greedy(tiny, texts, 60)
    assert any(ord(letter) > 127 and letter != "\ufffd" for letter in "".join(expected))
    assert [chat(client, text, "tiny", max_tokens=60, stream=True) for text in texts] == expected


def test_a_stray_byte_spoils_no_earlier_text():
    """With a SentencePiece model's byte tokens, it turns every byte of its run into U+FFFD."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    completion = Completion(tokenizer, tokenizer.encode("a\ufffd").ids, True, 5, (), ())
    completion.add({"token_ids": [*"日".encode(), 0xE6, 256]})
    assert completion.outputs()["text"].tolist() == ["日\ufffda"]


def test_a_window_that_is_only_in_the_mask_ends_the_context(tmp_path):
    tiny_hub.save("generator", tmp_path / "in")
    sizes = tiny_hub.SIZES | {"intermediate_size_mlp": 16, "head_dim": 8, "num_key_value_heads": 2, "vocab_size": 260}
    config = transformers.Llama4TextConfig(**sizes, attention_chunk_size=40, moe_layers=[], pad_token_id=None)
    transformers.Llama4ForCausalLM(config).save_pretrained(tmp_path / "in")
    assert (done := run_cli("export", tmp_path / "in", "-o", tmp_path / "out")).returncode == 0, done.stderr
    with load(tmp_path / "out") as program, pytest.raises(InvalidInputError, match="context is 40"):
        program.predictor().run({"prompt": "a" * 50})


def test_a_stream_has_openais_shape(client):
    asked = {"model": "chat", "messages": user(PROMPTS[0]), "max_completion_tokens": 5}
    whole = client.chat.completions.create(**asked)
    first, *middle, last, usage = client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert (first.choices[0].delta.role, last.choices[0].finish_reason) == ("assistant", "length")
    assert {part.choices[0].finish_reason for part in (first, *middle)} == {None}
    assert (usage.choices, usage.usage, whole.usage.completion_tokens) == ([], whole.usage, 5)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_before_it(client, stream):
    whole = chat(client, PROMPTS[0])
    stop = whole[21:32]  # across several tokens
    assert chat(client, PROMPTS[0], stop=[stop, stop[:3] + "\0"], stream=stream) == whole[: whole.index(stop)]


def test_a_seed_repeats_a_sample_whatever_else_runs(client):
    def sample(seed):
        return chat(client, PROMPTS[1], temperature=1.2, seed=seed, max_tokens=16)

    with ThreadPoolExecutor(5) as threads:
        *same, other, one, another = threads.map(sample, [7, 7, 8, None, None])
    assert same == [sample(7)] * 2
    assert len({same[0], other, one, another}) == 4


def test_an_answer_follows_its_schema_and_a_bad_schema_harms_no_other(server, client):
    class City(pydantic.BaseModel):
        is_large: bool
        rank: int = pydantic.Field(ge=1, le=9)

    expected, asked = (
        chat(client, PROMPTS[0], max_tokens=40),
        {"model": "chat", "messages": user("Describe Paris as JSON.")},
    )
    with ThreadPoolExecutor(1) as threads:
        beside = threads.submit(chat, client, PROMPTS[0], max_tokens=40)
        for schema in (
            {"type": "nothing"},
            {"$ref": "#/nowhere"},
            {"type": "string", "pattern": "("},
            {"not": {}},
            {"type": "number", "maximum": 1},
            {"type": "object", "required": ["a"]},
            {"enum": ["a", "bbbb"], "minLength": 3},
        ):
            with pytest.raises(openai.BadRequestError, match="Schema"):
                client.chat.completions.create(
                    **asked, response_format={"type": "json_schema", "json_schema": {"schema": schema}}
                )
    assert beside.result() == expected
    assert (
        client.chat.completions.parse(**asked, response_format=City, max_tokens=60).choices[0].message.parsed.rank < 10
    )


def following(**properties):
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def bounded_strings(count):
    return following(**{f"p{n}": {"type": "string", "maxLength": 300 + n} for n in range(count)})


def test_other_streams_go_on_while_a_schema_compiles(server, client):
    steps = server.metric("modelpool_batch_size_count", model="chat")
    with ThreadPoolExecutor(9) as threads:
        slow = threads.submit(chat, client, "Hello", max_tokens=1, **bounded_strings(2))
        eventually(lambda: server.metric("modelpool_batch_size_count", model="chat") > steps)
        behind = [threads.submit(chat, client, "Hello", max_tokens=60, **following(n={"const": n})) for n in range(8)]
        assert chat(client, "Hello", max_tokens=2)
        assert not slow.done()
    assert slow.result().startswith("{")
    assert [json.loads(one.result()) for one in behind] == [{"n": n} for n in range(8)]
    with pytest.raises(openai.APIStatusError, match="32 different lengths"):
        chat(client, "Hello", **bounded_strings(33))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n": 2}, '"n"'),
        ({"logprobs": True}, '"logprobs"'),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, '"tools"'),
        ({"extra_body": {"temprature": 1}}, '"temperature"?'),
        ({"top_p": 2}, '"top_p"'),
        ({"max_tokens": 8192}, "context is 8192"),
        ({"messages": user("a " * 9000)}, "context is 8192"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "role"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "must be text"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(client, options, cause):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**{"model": "chat", "messages": user("Hi"), "stream": True} | options)
    assert cause in caught.value.body["message"]


def test_langchain(server, client):
    shared = {"base_url": f"{server.url}/v1", "api_key": "-", "model": "chat", "temperature": 0, "max_tokens": 12}
    model, expected = ChatOpenAI(**shared), chat(client, PROMPTS[0], max_tokens=12)
    assert model.invoke(PROMPTS[0]).content == "".join(part.content for part in model.stream(PROMPTS[0])) == expected
    texts = server.outputs("chat", {"prompt": ["The sea is", "One, two,"], "max_tokens": 12})["text"]
    assert OpenAI(**shared).batch(["The sea is", "One, two,"]) == texts
    assert "".join(OpenAI(**shared).stream("The sea is")) == texts[0]


def test_our_own_routes_a_handler_and_the_library_agree(server, folder):
    asked, client = {"prompt": "ABC", "max_tokens": 12}, Client(server.url)
    expected = server.outputs("tiny", asked, trace=True)
    assert "".join(result["text"][0] for result in client.stream("tiny", asked)) == expected["text"][0]
    assert "".join(result["text"][0] for result in client.stream("shout", "abc")) == expected["text"][0]
    assert server.outputs("shout", "abc") == expected
    with load(folder / "generators/tiny") as program:
        assert program.predictor().run(asked)["text"].tolist() == expected["text"]
    assert_error(server.predict("tiny", {"input_ids": [[1]], "sampling": {}}, method="forward"), 404, "generate")


def test_a_caller_who_leaves_stops_the_work(server, client):
    def steps():
        return server.metric("modelpool_batch_size_count", model="chat")

    with client.completions.create(model="chat", prompt="1, 2, 3, 4,", max_tokens=4000, stream=True) as parts:
        next(iter(parts))
    eventually(lambda: server.metric("modelpool_requests_total", model="chat", status="499"))
    before = steps()
    client.completions.create(model="chat", prompt="1, 2,", max_tokens=3)
    assert steps() - before <= 4


def test_a_worker_that_dies_fails_its_streams_and_is_replaced(folder, tiny):
    with serving(folder / "generators/tiny") as server:
        expected = server.outputs("tiny", asked := {"prompt": "a", "max_tokens": 8})
        server.workers()[0].kill()
        assert eventually(lambda: server.predict("tiny", asked).json().get("outputs")) == expected


@pytest.mark.parametrize("seconds", [4, 40])
def test_whisper(server, client, seconds):
    sound, folder = recording(seconds), snapshot_download(WHISPER, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True} if seconds > 30 else {}
    inputs = processor(sound.ravel().astype(np.float32) / 2**15, sampling_rate=16000, return_tensors="pt", **whole)
    ids = model.generate(**inputs, language="en", task="transcribe", return_timestamps=seconds > 30)
    expected, file = processor.batch_decode(ids, skip_special_tokens=True)[0].strip(), ("call.wav", as_wav(sound))
    assert client.audio.transcriptions.create(model="whisper-tiny", file=file, language="en").text == expected
    if seconds < 30:
        text = client.audio.transcriptions.create(
            model="whisper-tiny", file=file, language="EN", response_format="text"
        )
        assert text.strip() == expected
        for options in ({"response_format": "srt"}, {"language": "english"}, {"temperature": 0.5}):
            with pytest.raises(openai.BadRequestError, match=next(iter(options))):
                client.audio.transcriptions.create(model="whisper-tiny", file=file, **options)
        assert "text" in json.loads(server.post("/v1/audio/transcriptions", files={"file": file}).text)
