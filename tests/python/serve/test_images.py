"""Whatever a client sends as an image, it gets an answer or a 400, and other requests never notice."""

import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image, ImageOps
from support.engines import answer, wait_until
from support.hosts import data_url, hosting, saved, trickle
from support.servers import command, saying, send_raw, serving
from support.vision_models import WRITERS, picture, question, write_internvl

import turbo

CHAT = "/v1/chat/completions"
SMALL = {"device": "cpu", "threads": 1, "session_len": 1024, "max_batch_size": 4}
GREEDY = {"temperature": 0, "max_tokens": 4, "return_logprob": True}
PICTURE = picture(90, 60)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """Opens one of a family when it is first asked for."""
    opened = {}

    def engine_of(family):
        if family not in opened:
            opened[family] = turbo.Engine(WRITERS[family](tmp_path_factory.mktemp(family)).folder, **SMALL)
        return opened[family]

    yield engine_of
    for engine in opened.values():
        engine.close()


@pytest.fixture(scope="module")
def server(engines):
    with serving(engines("internvl"), allowed_media_domains=["127.0.0.1"]) as client:
        yield client


@pytest.fixture(scope="module", params=WRITERS)
def each_server(request, engines):
    with serving(engines(request.param)) as client:
        yield client


def outcome(server, *urls):
    body = server.ask(CHAT, messages=question(*urls), **GREEDY)
    return body["usage"]["prompt_tokens"], body["choices"][0]["output_token_logprobs"]


def refusal(server, *urls):
    response = server.post(CHAT, json={"messages": question(*urls), **GREEDY})
    assert response.status_code == 400, response.text
    return response.json()["message"]


def test_online_and_offline_give_the_same_answer(each_server):
    reply = answer(each_server.service.engine, question(PICTURE), max_new_tokens=4, logprobs=0)
    chosen = [[row[token], token] for token, row in zip(reply.token_ids, reply.logprobs, strict=True)]
    assert outcome(each_server, data_url(PICTURE)) == (reply.input_token_len, chosen)


def test_any_mode_gets_the_answer_of_its_rgb_version(server):
    grey = PICTURE.convert("L")
    for image in (
        *map(PICTURE.convert, ("L", "LA", "P", "RGBA", "CMYK")),
        grey.convert("I;16").point(lambda v: v * 257),
    ):
        expected = grey if image.mode == "I;16" else image
        assert outcome(server, data_url(image, "TIFF")) == outcome(server, data_url(expected.convert("RGB")))
    first = PICTURE.convert("P").convert("RGB")
    for format in ("GIF", "WEBP"):
        url = data_url(first, format, save_all=True, append_images=[ImageOps.invert(first)], lossless=True)
        assert outcome(server, url) == outcome(server, data_url(first))


def test_tiny_and_thin_images_are_scaled_and_answered(each_server):
    text_alone, _ = outcome(each_server)
    for size in ((1, 1), (26, 28), (332, 27), (8000, 40), (1, 12000)):
        assert outcome(each_server, data_url(Image.new("RGB", size, "teal")))[0] > text_alone + 2


def test_a_cut_file_is_answered_and_a_web_page_is_named(server):
    with hosting({"/cut.jpg": saved(PICTURE, "JPEG")[:-128], "/a.jpg": b"<!doctype html><p>Gone"}) as host:
        assert outcome(server, host.url + "/cut.jpg")
        message = refusal(server, data_url(PICTURE), host.url + "/a.jpg")
    assert message.startswith(f"messages[0].content[1]: image 2 ({host.url}/a.jpg) is an HTML page")


def test_similar_pictures_at_once_get_the_answers_that_they_get_with_no_cache(tmp_path):
    folder, base, urls = write_internvl(tmp_path).folder, picture(170, 110), []
    for corner in ((0, 0), (169, 0), (169, 109), (80, 50)):
        (similar := base.copy()).putpixel(corner, (255, 0, 255))
        urls += [data_url(similar)] * 2
    outcomes = []
    for caching in (True, False):
        with (
            turbo.Engine(folder, enable_prefix_caching=caching, **SMALL) as engine,
            serving(engine) as server,
            ThreadPoolExecutor(4) as clients,
        ):
            outcomes.append(list(clients.map(lambda url: outcome(server, url), urls * 2)))
    assert outcomes[0] == outcomes[1]
    assert len(set(map(str, outcomes[0]))) == 4


def random_file(rng, size):
    modes = {"PNG": "1 L LA P RGB RGBA I;16", "JPEG": "L RGB CMYK", "TIFF": "L RGBA CMYK I F", "GIF": "P", "BMP": "RGB"}
    modes |= {"WEBP": "RGB RGBA", "AVIF": "RGB RGBA"} if size[0] * size[1] < 10**4 else {}
    format = rng.choice(list(modes))
    return saved(PICTURE.convert("L").convert(rng.choice(modes[format].split())).resize(size, 0), format)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_every_picture_gets_an_answer_or_a_400_while_a_text_stream_gets_its_own(each_server):
    server, rng = each_server, random.Random(7)
    sizes = [(round(12000 ** rng.random()), round(9000 ** rng.random())) for _ in range(40)]
    files = [random_file(rng, size) for size in [(1, 1), (12000, 1), *sizes] if size[0] * size[1] < 10**6]
    if server.service.engine._runtime.intake.settings.family == "qwen":  # once, as it takes seconds
        files.append(saved(Image.new("L", (12000, 9000), 99), "JPEG"))
    cut = [data[: rng.randrange(len(data))] for data in files[:16]]

    def stream():
        events = server.events(CHAT, messages=question(), **GREEDY | {"max_tokens": 60, "ignore_eos": True})
        return [pair for event in events for pair in event["choices"][0].get("output_token_logprobs", ())]

    def send(data):
        return server.post(CHAT, json={"messages": question(data_url(data)), **GREEDY})

    alone = stream()
    with ThreadPoolExecutor(4) as clients:
        sent = [clients.submit(send, data) for data in cut + files]
        for waited in sent[::8]:
            assert stream() == alone
            waited.result()
    responses = [future.result() for future in sent]
    assert [each.text for each in responses[len(cut) :] if each.status_code != 200] == []
    assert all(each.status_code == 200 or (each.status_code == 400 and "image 1" in each.text) for each in responses)
    server.wait_until_idle()
    assert server.service.guard.held_bytes == 0


def test_every_route_makes_the_same_prompt(server):
    url, words = data_url(PICTURE), {"type": "text", "text": "Hi"}
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    part = {"type": "input_image", "image_url": url, "detail": "auto"}
    with saying(server.service.engine, "A") as prompts, hosting({"/a": saved(PICTURE)}) as host:
        tokens = server.ask(CHAT, messages=question(url, text="Hi"))["usage"]["prompt_tokens"]
        for image in (block, {"type": "image", "source": {"type": "url", "url": host.url + "/a"}}):
            messages = [{"role": "user", "content": [image, words]}]
            server.ask("/v1/messages", messages=messages, max_tokens=9)
            assert server.ask("/v1/messages/count_tokens", messages=messages) == {"input_tokens": tokens}
        server.ask("/v1/responses", input=[{"role": "user", "content": [part, words]}])
        server.ask("/generate", prompt=prompts[0], image_data=url)
        server.ask(CHAT, input_ids=server.ask("/v1/encode", input=prompts[0])["input_ids"], image_data=[{"url": url}])
        assert len(prompts) == 6 and len(set(prompts)) == 1

        result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
        server.ask(CHAT, messages=[{**question(url, text="")[0], "role": "tool"}])
        server.ask("/v1/messages", messages=[{"role": "user", "content": [result]}], max_tokens=9)
        server.ask("/v1/responses", input=[{"type": "function_call_output", "call_id": "a", "output": [part]}])
        assert len(set(prompts[6:])) == 1 and prompts[6].count("<IMG") == prompts[0].count("<IMG") > 0


def test_a_request_chooses_how_many_tiles_and_its_replies_share_them(server):
    def tiles(url, **fields):
        before = server.metrics()["turbo:encoded_tiles_total"]
        server.ask(CHAT, messages=[{"role": "user", "content": [{"type": "image_url", "image_url": url}]}], **fields)
        return server.metrics()["turbo:encoded_tiles_total"] - before

    first, second = (data_url(picture(300, 100, seed)) for seed in (1, 2))
    assert tiles({"url": first, "max_dynamic_patch": 1}, max_tokens=1) == 1
    assert tiles(second, max_tokens=1, mm_processor_kwargs={"max_dynamic_patch": 2}) == 3
    with hosting({"/a": saved(PICTURE)}) as host:
        choices = server.ask(CHAT, messages=question(host.url + "/a"), n=3, **GREEDY)["choices"]
        assert len(host.requests) == len({str(choice["output_token_logprobs"]) for choice in choices}) == 1


def test_no_route_reaches_the_servers_own_machine(engines, tmp_path):
    PICTURE.save(path := tmp_path / "a.png")
    with serving(engines("internvl")) as server, hosting({"/a": saved(PICTURE)}) as host:
        for url, cause in ((host.url + "/a", "--allowed-media-domains"), (str(path), "reads no local files")):
            blocks = [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": url}}]}]
            for route, body in (
                (CHAT, {"messages": question(url), "stream": True}),
                ("/generate", {"prompt": "a", "image_data": url}),
                ("/v1/messages", {"messages": blocks, "max_tokens": 1}),
                ("/v1/messages/count_tokens", {"messages": blocks}),
                (
                    "/v1/responses",
                    {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]},
                ),
            ):
                response = server.post(route, json=body)
                assert (response.status_code, cause in response.text) == (400, True)
        assert host.requests == []


def test_slow_hosts_hold_up_nobody_and_are_dropped_when_their_clients_leave(server):
    with hosting({"/slow": trickle(b".", 0.02)}) as host:
        connections = [send_raw(server, CHAT, {"messages": question(host.url + "/slow")}) for _ in range(12)]
        wait_until(lambda: len(host.requests) == 12)
        assert outcome(server, data_url(PICTURE)) and not host.hung_up.is_set()
        for connection in connections:
            connection.close()
        assert host.hung_up.wait(5)
        server.wait_until_idle()
    assert server.service.guard.held_bytes == 0


def test_images_that_cannot_be_taken_are_refused_before_any_is_decoded(engines, monkeypatch):
    monkeypatch.setattr("turbo.vl.resize.cut_tiles", None)
    url = data_url(Image.new("RGB", (300, 200)))
    with serving(engines("internvl"), max_queued_image_bytes=100_000) as server:
        assert "image 65" in (message := refusal(server, *[url] * 65)) and "--max-images" in message
        assert "of them for images" in refusal(server, *[url] * 60)
        assert "image 2" in (message := refusal(server, url, url)) and "--max-queued-image-bytes" in message
        wait_until(lambda: server.service.guard.held_bytes == 0)


def test_decoding_stops_when_the_client_leaves(server, monkeypatch):
    from turbo.vl import decode

    decoded, gone, real = [], threading.Event(), decode.decode
    monkeypatch.setattr(decode, "decode", lambda data: decoded.append(data) or (gone.wait(60) and real(data)))
    with send_raw(server, CHAT, {"messages": question(*[data_url(PICTURE)] * 3)}):
        wait_until(lambda: decoded)
        assert server.ask(CHAT, messages=question(), **GREEDY)
    server.wait_until_idle()
    gone.set()
    monkeypatch.undo()
    assert outcome(server, data_url(PICTURE)) and len(decoded) == 1


OFFLINE = """
import sys
model, url = sys.argv[1:]

from turbo import pipeline, TurbomindEngineConfig, ChatTemplateConfig, GenerationConfig
from turbo.vl import load_image

template = ChatTemplateConfig("internvl-internlm2")
template.meta_instruction = "你是一个看图助手。"
pipe = pipeline(model, chat_template_config=template, backend_config=TurbomindEngineConfig(session_len=8192))
sampling = GenerationConfig(top_k=40, top_p=0.8, temperature=0.8)
session = pipe.chat(("图里有什么？", load_image(url)), gen_config=sampling)
print(session.response.text)

print(session.response.finish_reason, session.response.input_token_len)
"""


def test_an_internvl_deployment_of_lmdeploy_works_online_and_offline(tmp_path):
    folder = write_internvl(tmp_path / "model", max_position_embeddings=8192).folder
    given = {"model_name": "internvl-internlm2", "meta_instruction": "你是一个看图助手。"}
    given["stop_words"] = ["<|im_start|>", "<|im_end|>"]
    (template := tmp_path / "chat_template.json").write_text(json.dumps(given, ensure_ascii=False), encoding="utf-8")
    flags = f"""--model-name InternVL2-8B --backend turbomind --chat-template {template} --api-keys KEY --log-level INFO
        --allowed-media-domains 127.0.0.1 --vision-max-batch-size 8 --max-new-tokens 64"""
    with hosting({"/a.jpg": saved(PICTURE.resize((1920, 1080)), "JPEG")}) as host:
        url = host.url + "/a.jpg"
        with command(tmp_path / "log", "api_server", folder, *flags.split()) as server:
            client = openai.OpenAI(api_key="KEY", base_url=server.url + "/v1")
            content = [{"type": "text", "text": "图里有什么？"}, {"type": "image_url", "image_url": {"url": url}}]
            model, messages = client.models.list().data[0].id, [{"role": "user", "content": content}]
            reply = client.chat.completions.create(model=model, messages=messages, temperature=0.8, top_p=0.8)
            assert (model, url in server.log()) == ("InternVL2-8B", False)
        offline = subprocess.run([sys.executable, "-c", OFFLINE, folder, url], capture_output=True, check=True)

    marks, tiles = 2 * 2 + 1 + 2, 2 + 1
    tokens = marks + tiles * 4 + len("system\n你是一个看图助手。\nuser\n图里有什么？\n\nassistant\n".encode())
    reason, offline_tokens = offline.stdout.split()[-2:]
    assert reply.usage.prompt_tokens == int(offline_tokens) == tokens
    assert {reason.decode(), reply.choices[0].finish_reason} <= {"stop", "length"}
