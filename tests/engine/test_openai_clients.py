"""The request layer on `vllm serve`, through the `openai` client. Each test is its own tenant."""

import contextlib
import json
import math
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from harness.cli import ucm
from harness.server import quick_flags, ucm_flags
from harness.workspace import temporary_workspace
from tests.engine.chatting import greedy_tokens, make_chat_model
from tests.engine.support import eventually, serving, settings_of
from ucm._ids import layer_tenant_tag
from ucm.serving._http.replies import get_answer

KEY, OTHER_KEY = "first-key", "second-key"
OPERATOR_KEY = "the-key-of-the-operator"
OPERATOR = {"X-UCM-Operator-Key": OPERATOR_KEY}
ASKED, REWORDED = "How do I reset my password?", "How can I reset my password"
ENDLESS = {"max_tokens": 8000, "extra_body": {"ignore_eos": True}}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Rome"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


class Site:
    """One answer file, and the server that uses it now."""

    def __init__(self, stack, model):
        self.stack, self.model = stack, model
        self.workspace = stack.enter_context(temporary_workspace())

    def start(self, model):
        layer = {
            "cache_path": str(self.workspace.root),
            "max_concurrent": 1,
            "max_queue_size": 2,
            "ageing_seconds": 1000,
            "lookup_timeout": 30,
            "tenant_header": "X-Tenant",
            "verifier": "tests.engine.verifier:unless_about_volcanoes",
            "features": {"enable_similarity_search": True, "enable_drafts": True},
        }
        settings = settings_of(self.workspace, cache_buffer_capacity_gb="64MiB")
        (key_file := self.workspace.root / "key").write_text(f"{OPERATOR_KEY}\n")
        settings["operator_key_file"] = str(key_file)
        settings["clients"] = {"tenants": {"humble": {"max_priority": "low"}}}
        flags = [
            *quick_flags(),
            *ucm_flags(settings | {"ucm_serving": layer}),
            *("--served-model-name", "tiny", "--api-key", KEY, OTHER_KEY),
            *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
            "--trust-request-chat-template",
            *(
                "--structured-outputs-config",
                '{"backend":"xgrammar","disable_any_whitespace":true}',
            ),
        ]
        self.server = self.stack.enter_context(serving(model, flags, self.workspace, forks=True))

    def running(self):
        return self.server.metric("num_requests_running")


class Client:
    def __init__(self, site, tenant, key=KEY):
        self.site, self.tenant, self.key = site, tenant, key

    @property
    def api(self):
        headers = {"X-Tenant": self.tenant} if self.tenant else {}
        url = f"{self.site.server.url}/v1"
        return openai.OpenAI(base_url=url, api_key=self.key, default_headers=headers, max_retries=0)

    def send(self, text, *, history=(), headers=None, **options):
        """The raw response, whose headers have come."""
        return self.api.chat.completions.with_raw_response.create(
            messages=[*history, {"role": "user", "content": text}],
            extra_headers=headers,
            **{"model": "tiny", "temperature": 0, "max_tokens": 12, **options},
        )

    def kind(self, text, control=None, **options):
        response = self.send(text, headers=control and {"Cache-Control": control}, **options)
        if options.get("stream"):
            list(response.parse())
        return response.headers["X-UCM-Cache"]

    def text(self, text, **options):
        return self.send(text, **options).parse().choices[0].message.content

    def delete(self, entry=""):
        return self.api.delete(f"/ucm/answers{entry}", cast_to=object)

    def call(self, route, body=None, method="POST", **headers):
        headers = {"Authorization": f"Bearer {self.key}", "X-Tenant": self.tenant, **headers}
        given = {name: value for name, value in headers.items() if value}
        url = self.site.server.url + route
        return httpx.request(method, url, json=body, headers=given, timeout=120)

    def post(self, **body):
        """Spelt as given, which the `openai` client would not keep to."""
        headers = {"Authorization": f"Bearer {self.key}", "X-Tenant": self.tenant}
        return httpx.post(
            f"{self.site.server.url}/v1/{'chat/' * ('messages' in body)}completions",
            content=json.dumps({"model": "tiny", "temperature": 0, "max_tokens": 2, **body}),
            headers={"Content-Type": "application/json", **headers},
            timeout=60,
        )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        made = Site(stack, make_chat_model(tmp_path_factory.mktemp("chat")))
        made.start(made.model)
        yield made


@pytest.fixture
def client(site, request):
    return Client(site, request.node.name.encode("ascii", "backslashreplace").decode())


def summary(reply):
    """What a client learns from a reply, whole or put together by its own library."""
    choices = [
        (
            choice.index,
            choice.message.content or None,
            [
                (c.id, c.function.name, c.function.arguments)
                for c in choice.message.tool_calls or ()
            ],
            choice.finish_reason,
            choice.logprobs and [(each.token, each.logprob) for each in choice.logprobs.content],
        )
        for choice in reply.choices
    ]
    return reply.model, choices, reply.usage.prompt_tokens, reply.usage.completion_tokens


def answer_of(client, stream, **options):
    if not stream:
        response = client.send(ASKED, **options)
        return response.headers["X-UCM-Cache"], summary(response.parse())
    response = client.send(ASKED, stream=True, stream_options={"include_usage": True}, **options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in response.parse():
        assert chunk.object == "chat.completion.chunk"
        state.handle_chunk(chunk)
    return response.headers["X-UCM-Cache"], summary(state.current_completion_snapshot)


def test_a_repeat_is_served_without_the_engine(site, client):
    first = client.send(ASKED)
    generated = site.server.metric("generation_tokens_total")
    again = client.send(ASKED)
    assert [each.headers["X-UCM-Cache"] for each in (first, again)] == ["miss", "exact"]
    assert first.headers["X-UCM-Cache-Id"] == again.headers["X-UCM-Cache-Id"]
    assert int(again.headers["Age"]) >= 0
    assert summary(again.parse()) == summary(first.parse())
    assert again.parse().choices[0].finish_reason == "length"
    assert again.parse().id != first.parse().id
    assert site.server.metric("generation_tokens_total") == generated


@pytest.mark.parametrize("streams_first", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"n": 2, "temperature": 1, "seed": 1, "logprobs": True},
        {
            "tools": [WEATHER],
            "tool_choice": {"type": "function", "function": {"name": "weather"}},
            "max_tokens": 40,
        },
    ],
    ids=["choices", "tool"],
)
def test_one_entry_serves_both_forms(client, streams_first, options):
    kind, first = answer_of(client, streams_first, **options)
    assert kind == "miss"
    assert all(choice[2 if "tools" in options else 4] for choice in first[1])
    for stream in (False, True):
        assert answer_of(client, stream, **options) == ("exact", first)


def test_a_stream_gets_usage_only_if_it_asks(client):
    for _ in ("miss", "hit"):
        chunks = list(client.send(ASKED, stream=True).parse())
        assert all(chunk.choices and chunk.usage is None for chunk in chunks)
        assert chunks[-1].system_fingerprint
    assert client.send(ASKED).parse().usage.completion_tokens == 12


@pytest.mark.parametrize("streams_first", [False, True])
def test_completions_hit_in_both_forms(client, streams_first):
    def complete(prompt, stream):
        response = client.api.completions.with_raw_response.create(
            model="tiny", prompt=prompt, temperature=0, max_tokens=12, stream=stream
        )
        parts = [each.choices[0] for each in (response.parse() if stream else [response.parse()])]
        text = "".join(part.text for part in parts)
        return response.headers["X-UCM-Cache"], text, parts[-1].finish_reason

    kind, *first = complete(ASKED, streams_first)
    assert kind == "miss"
    for stream in (False, True):
        assert complete(ASKED, stream) == ("exact", *first)
        assert complete(REWORDED, stream) == ("similar", *first)
    assert client.kind(ASKED) == "miss"


def test_each_choice_of_a_batch_must_be_there(client):
    batch = {"model": "tiny", "prompt": ["a", "b"], "n": 2, "seed": 1, "max_tokens": 2}
    create = client.api.completions.with_raw_response.create
    assert len(list(create(**batch, stream=True).parse())) >= 4
    hit = create(**batch)
    assert hit.headers["X-UCM-Cache"] == "exact"
    assert get_answer(json.loads(hit.content), 4)
    assert not get_answer(json.loads(hit.content), 5)


def test_an_error_reaches_the_client_and_is_not_stored(client):
    for stream in (False, True, False):
        with pytest.raises(openai.BadRequestError, match="max_tokens"):
            client.send(ASKED, max_tokens=10**6, stream=stream)
    with pytest.raises(openai.NotFoundError):
        client.send(ASKED, model="another")
    assert client.delete() == {"deleted": 0}


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b'{"messages": 7}', b'{"messages": [7]}', b"[" * 100_000], ids=len
)
def test_a_malformed_body_gets_vllms_own_refusal(site, body):
    headers = {
        "Authorization": f"Bearer {KEY}",
        "Content-Type": "application/json",
        "X-Tenant": "a",
    }
    url = f"{site.server.url}/v1/chat/completions"
    assert httpx.post(url, content=body, headers=headers).status_code == 400


@pytest.mark.parametrize(
    "headers",
    [{"Cache-Control": "max-age=soon"}, {"X-UCM-Priority": "top"}, {"X-UCM-Timeout": "-1"}],
    ids=str,
)
def test_a_bad_header_is_named(client, headers):
    with pytest.raises(openai.BadRequestError, match=r"is \\?'(soon|top|-1)\\?': give"):
        client.send(ASKED, headers=headers)


def test_every_field_is_in_the_key(client):
    changes = [
        {},
        {"max_tokens": 11},
        {"stop": ["zebra"]},
        {"frequency_penalty": 0.5},
        {"user": "someone"},
        {"extra_body": {"cache_salt": "a"}},
        {"extra_body": {"cache": {"namespace": "a"}}},
        {"extra_body": {"prompt_logprobs": 0}},
        {"extra_body": {"prompt_logprobs": 0}, "stream": True},
        {"extra_body": {"not_yet_invented": 1}},
    ]
    for kind in ("miss", "exact"):
        assert [client.kind(ASKED, **change) for change in changes] == [kind] * len(changes)
    assert client.kind(ASKED, extra_body={"request_id": "mine"}) == "exact"


def test_the_key_covers_the_clock_that_a_template_shows(client):
    def stamped(form):
        template = f"{{{{ strftime_now('{form}') }}}} {{{{ messages[0].content }}}}"
        return {"extra_body": {"chat_template": template}}

    replies = [client.send(text, **stamped("%c %f")).headers for text in (ASKED, ASKED, REWORDED)]
    assert [each["X-UCM-Cache"] for each in replies] == ["miss"] * 3
    assert replies[0]["X-UCM-Cache-Id"] != replies[1]["X-UCM-Cache-Id"]
    assert client.delete() == {"deleted": 0}  # the model saw a later time than each key did
    kinds = [client.kind(text, **stamped("%C")) for text in (ASKED, ASKED, f"{REWORDED}\n")]
    assert kinds == ["miss", "exact", "similar"]


def backwards(value):
    if isinstance(value, dict):
        return {name: backwards(value[name]) for name in reversed(value)}
    return list(map(backwards, value)) if isinstance(value, list) else value


def test_spellings_of_one_request_share_a_key(client):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "user", "content": [{"type": "text", "text": ASKED}]},
    ]
    chat = {"messages": turns, "chat_template_kwargs": {"a": 1, "b": 2}, "top_p": 1}
    spellings = [
        backwards(chat),
        chat | {"messages": [turns[0], {"role": "user", "content": ASKED}]},
        chat | {"messages": [turns[0] | {"reasoning": None}, turns[1]]},
        chat | {"temperature": 0.0, "top_p": 1.0},
        chat | {"n": 1, "seed": None, "logprobs": False},
    ]
    kinds = [client.post(**body).headers["X-UCM-Cache"] for body in (chat, *spellings)]
    assert kinds == ["miss", *["exact"] * len(spellings)]
    kinds = [client.post(prompt=ASKED, temperature=t).headers["X-UCM-Cache"] for t in (0, 0.0)]
    assert kinds == ["miss", "exact"]


def test_an_order_or_a_default_that_has_an_effect_is_not_spelling(client):
    schema = {"type": "object", "properties": {"a": {"type": "null"}, "b": {"type": "null"}}}
    form = {"type": "json_schema", "json_schema": {"name": "pair", "schema": schema}}
    part = {"type": "text", "text": ASKED, "a": 1, "b": 2}
    quoting = {
        "messages": [{"role": "user", "content": [part]}],
        "chat_template": "{% for m in messages %}{% for c in m.content %}{{ c | tojson }}"
        "{% endfor %}{% endfor %}",
    }
    ordered = [{"tools": [WEATHER]}, {"response_format": form}, quoting]
    changes = [*ordered, *map(backwards, ordered), {"tools": [WEATHER], "tool_choice": "none"}]
    chat = {"messages": [{"role": "user", "content": ASKED}]}
    entries = {client.post(**chat | each).headers["X-UCM-Cache-Id"] for each in changes}
    assert len(entries) == len(changes)


@pytest.mark.parametrize("namespace", [1.1, 7, True, ["a"]], ids=str)
def test_a_namespace_must_be_a_string(client, namespace):
    with pytest.raises(openai.BadRequestError, match=r"cache\.namespace is .*: give a string"):
        client.send(ASKED, extra_body={"cache": {"namespace": namespace}})


@pytest.mark.parametrize(
    "field",
    [
        {"stop": ["\ud83d"]},
        {"request_id": "\udc00"},
        {"vllm_xargs": {"\ud83d": 1}},
        {"prompt": "\ud83d"},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_lone_surrogate_is_refused_by_its_field(client, field):
    refusal = client.post(**{"prompt": "😀"} | field)
    assert refusal.status_code == 400
    assert f"'{next(iter(field))}' has a lone surrogate" in refusal.json()["error"]["message"]
    assert client.post(prompt="😀").status_code == 200


def test_samples_are_reused_only_by_choice(client):
    assert len({client.text(ASKED, temperature=1) for _ in range(3)}) == 3
    assert client.kind(ASKED, "use-cache", temperature=1) == "exact"
    assert client.kind(ASKED, temperature=1, extra_body={"cache": {"use-cache": True}}) == "exact"
    assert [client.kind(ASKED, temperature=1, seed=-1) for _ in range(2)] == ["miss", "miss"]


def test_cache_control(client):
    assert [client.kind(ASKED, "no-store") for _ in range(2)] == ["miss", "miss"]
    with pytest.raises(openai.InternalServerError, match="only-if-cached"):
        client.kind(ASKED, "only-if-cached")
    assert client.kind(ASKED, "No-Cache, no-store") == "bypass"
    assert client.kind(ASKED, extra_body={"cache": False}) == "bypass"
    assert client.kind(ASKED, "no-cache") == "miss"
    assert client.kind(ASKED, "only-if-cached, max-age=600, private") == "exact"
    assert client.kind(REWORDED, "similarity=0.999, no-store") == "miss"
    assert client.kind(ASKED, "max-age=0.001, ttl=0.001") == "miss"
    time.sleep(0.002)
    assert client.kind(ASKED) == "miss"


@pytest.mark.parametrize(
    ("stored", "reworded", "near_miss"),
    [
        (
            "How do I enable dark mode?",
            "How can I enable dark mode?",
            "How do I disable dark mode?",
        ),
        ("Why is my code working?", "Why's my code working", "Why is my code not working?"),
        ("怎么打开蓝牙？", "如何打开蓝牙", "怎么关闭蓝牙？"),  # noqa: RUF001
        ("北京到上海要多久？", "请问北京到上海要多久", "上海到北京要多久？"),  # noqa: RUF001
        ("What is 15% of 200?", "What's 15% of 200?", "What is 15% of 250?"),
        ("Convert 5 km to miles", "Please convert 5 km to miles", "Convert 5 miles to km"),
        ("Did Alice pay Bob?", "did Alice pay Bob", "Did Bob pay Alice?"),
        ("Who founded Acme Ltd?", "Tell me who founded Acme Ltd.", "Who founded Acne Ltd?"),
    ],
    ids=["antonym", "negation", "zh antonym", "zh order", "number", "unit", "role", "name"],
)
def test_a_rewording_hits_and_a_near_miss_does_not(client, stored, reworded, near_miss):
    answer = client.text(stored)
    hit, miss = client.send(reworded), client.send(near_miss)
    assert hit.headers["X-UCM-Cache"] == "similar"
    assert float(hit.headers["X-UCM-Cache-Similarity"]) >= 0.8
    assert hit.parse().choices[0].message.content == answer
    assert miss.headers["X-UCM-Cache"] == "miss"
    assert miss.parse().choices[0].message.content != answer


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_earlier_turns_must_be_equal_and_only_the_last_may_be_reworded(client, role):
    def history(text):
        return [{"role": role, "content": text}]

    assert client.kind(ASKED, history=history("Be brief.")) == "miss"
    assert client.kind(REWORDED, history=history("Be brief.")) == "similar"
    assert client.kind(ASKED, history=history("Be brief!")) == "miss"
    assert client.kind(ASKED) == "miss"


def test_tool_turns_hit_only_exactly(client):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    used = [
        {"role": "assistant", "tool_calls": [call], "content": ""},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
    ]
    for options in (
        {"tools": [WEATHER], "tool_choice": "auto"},
        {"tools": [WEATHER], "tool_choice": "none"},
        {"history": used},
    ):
        kinds = [client.kind(text, **options) for text in (ASKED, ASKED, REWORDED)]
        assert kinds == ["miss", "exact", "miss"]


def test_tenants_share_neither_hits_nor_drafts(site, client):
    entry = client.send(ASKED).headers["X-UCM-Cache-Id"]
    for stranger in (Client(site, client.tenant, OTHER_KEY), Client(site, f"{client.tenant}2")):
        for text in (ASKED, REWORDED):
            headers = stranger.send(text, headers={"Cache-Control": "no-store"}).headers
            assert (headers["X-UCM-Cache"], headers.get("X-UCM-Drafts")) == ("miss", None)
        with pytest.raises(openai.NotFoundError):
            stranger.delete(f"/{entry}")
        assert stranger.delete() == {"deleted": 0}
    assert "X-UCM-Drafts" not in client.send(ASKED, extra_body={"cache_salt": "a"}).headers
    assert [Client(site, None).kind(ASKED) for _ in range(2)] == ["bypass", "bypass"]
    assert client.kind(ASKED) == "exact"


def test_the_api_key_guards_hits_and_deletion(site, client):
    assert [client.kind(ASKED) for _ in range(2)] == ["miss", "exact"]
    intruder = Client(site, client.tenant, "wrong")
    for attempt in (lambda: intruder.kind(ASKED, "only-if-cached"), intruder.delete):
        with pytest.raises(openai.AuthenticationError):
            attempt()


@pytest.mark.parametrize("topic", ["volcano", "glacier"])
def test_a_verifier_that_is_down_or_says_no_makes_a_miss(client, topic):
    client.send(f"How do I photograph a {topic}?")
    headers = client.send(f"How can I photograph a {topic}?").headers
    assert (headers["X-UCM-Cache"], headers["X-UCM-Cache-Veto"]) == ("miss", "verifier")


def test_a_wrong_hit_can_be_rejected_or_deleted(client):
    stored = client.text(ASKED)
    entry = client.send(REWORDED).headers["X-UCM-Cache-Id"]
    own = client.text(REWORDED, headers={"Cache-Control": "no-cache"})
    assert client.text(REWORDED) == own != stored
    assert client.delete(f"/{entry}") == {"deleted": 1}
    with pytest.raises(openai.NotFoundError, match="no such answer"):
        client.delete(f"/{entry}")
    assert client.text(ASKED) == own
    with pytest.raises(openai.BadRequestError, match="hexadecimal"):
        client.delete("/")
    assert client.delete() == {"deleted": 1}
    assert client.kind(REWORDED) == "miss"


def test_drafts_are_verified_so_greedy_output_is_unchanged(site, client):
    def tokens_and_accepted(text, **fields):
        before = site.server.metric("spec_decode_num_accepted_tokens_total")
        body = {"return_token_ids": True, "ignore_eos": True, **fields}
        reply = client.send(text, max_tokens=40, extra_body=body).parse()
        accepted = site.server.metric("spec_decode_num_accepted_tokens_total") - before
        return reply.prompt_token_ids, reply.choices[0].token_ids, accepted

    prompt, _, unaided = tokens_and_accepted(ASKED)
    right = greedy_tokens(site.model, prompt, 40)
    half_right = [token if place % 8 < 4 else 7 for place, token in enumerate(right)]
    accepted = []
    for draft in ([-1, *right], [-1, *half_right], [-1, right[0], 10**6], [-1, right[0], "7"]):
        _, tokens, count = tokens_and_accepted(ASKED, vllm_xargs={"ucm_drafts": draft})
        assert tokens == right
        accepted.append(count)
    assert accepted[0] >= 30 > accepted[1] > accepted[2] == accepted[3] == unaided


def test_near_answers_and_clauses_become_drafts(site, client):
    short = client.text(ASKED, max_tokens=40)
    before = site.server.metric("spec_decode_num_accepted_tokens_total")
    longer = client.send(ASKED, max_tokens=48)
    assert (longer.headers["X-UCM-Cache"], longer.headers["X-UCM-Drafts"]) == ("miss", "1")
    assert longer.parse().choices[0].message.content.startswith(short[:-1])
    assert site.server.metric("spec_decode_num_accepted_tokens_total") - before >= 15

    clauses = ["What is the tallest mountain in Africa", "how do I bake sourdough bread"]
    for clause in clauses:
        client.send(f"{clause}?")
    assert client.send(f"{' and '.join(clauses)}?").headers["X-UCM-Drafts"] == "2"


def test_identical_requests_share_a_generation_that_outlives_the_first(site, client):
    options = {"stream": True, "max_tokens": 400, "extra_body": {"ignore_eos": True}}
    before = site.server.metric("generation_tokens_total")
    first = client.send(ASKED, **options)
    second = client.send(ASKED, **options)
    first_id = next(iter(first.parse())).id
    first.parse().close()
    chunks = list(second.parse())
    assert (second.headers["X-UCM-Cache"], chunks[-1].choices[0].finish_reason) == (
        "shared",
        "length",
    )
    assert len({first_id, *(chunk.id for chunk in chunks)}) == 2
    assert site.server.metric("generation_tokens_total") - before == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_away_aborts_its_request(site, client, stream):
    before = site.server.metric("generation_tokens_total")
    if stream:
        client.send(ASKED, stream=True, **ENDLESS).parse().close()
    else:
        with pytest.raises(openai.APITimeoutError):
            client.send(ASKED, timeout=1, **ENDLESS)
    assert client.kind("Next, please") == "miss"  # the only turn is free again
    eventually(lambda: site.running() == 0)
    assert site.server.metric("generation_tokens_total") - before < 4000
    assert client.delete() == {"deleted": 1}


def test_a_deadline_ends_a_request_in_either_form(site, client):
    headers = {"X-UCM-Timeout": "1"}
    with pytest.raises(openai.APIStatusError, match=r"504.*deadline of 1 s"):
        client.send(ASKED, headers=headers, **ENDLESS)
    with pytest.raises(openai.APIError, match="deadline of 1 s"):
        list(client.send(ASKED, headers=headers, stream=True, **ENDLESS).parse())
    eventually(lambda: site.running() == 0)


def test_the_queue_is_bounded_and_goes_by_priority(client):
    def finished_at(priority):
        client.send(priority, headers={"X-UCM-Priority": priority}, max_tokens=60)
        return time.monotonic()

    def is_full():
        with pytest.raises(openai.APIStatusError) as refusal:
            client.send("probe", headers={"X-UCM-Timeout": "0.05"}, logprobs=True)
        return refusal.value.status_code == 429 and "max_queue_size" in refusal.value.message

    client.send("known")
    blocker = client.send(ASKED, stream=True, **ENDLESS).parse()
    with ThreadPoolExecutor() as threads, contextlib.closing(blocker):
        waiting = []
        for priority in ("low", "HIGH"):
            waiting.append(threads.submit(finished_at, priority))
            time.sleep(1)  # or a probe could take its place
        eventually(is_full)
        assert client.kind("known") == "exact"
    assert waiting[1].result() < waiting[0].result()


def test_a_request_that_refuses_to_save_kv_stores_no_answer_either(client):
    refusal = {"vllm_xargs": {"ucm_save": 0}}
    assert [client.kind(ASKED, extra_body=refusal) for _ in range(2)] == ["miss", "miss"]


def test_answers_survive_kill_9_and_a_reset_of_vllms_cache(site, client, tmp_path):
    answer = client.text(ASKED)
    copy = shutil.copytree(site.model, tmp_path / "copy")
    site.server.kill()
    site.start(copy)
    assert [client.kind(text) for text in (ASKED, REWORDED)] == ["exact", "similar"]
    assert client.text(ASKED) == answer
    site.server.reset_prefix_cache()
    assert client.kind(ASKED) == "exact"
    assert "Traceback" not in site.server.log()


@pytest.mark.parametrize(
    ("route", "field", "more"),
    [
        ("chat/completions", "messages", {"max_tokens": 1}),
        ("chat/completions", "messages", {"max_tokens": 1, "stream": True}),
        ("chat/completions", "messages", {"max_tokens": 1, "user": "x" * (17 << 20)}),
        ("responses", "input", {"max_output_tokens": 1}),
        ("messages", "messages", {"max_tokens": 1, "stream": True}),
    ],
    ids=["chat", "stream", "large", "responses", "messages"],
)
def test_no_store_keeps_the_prompts_kv_out_of_the_store_too(site, client, route, field, more):
    text, hits = f"{client.tenant[-12:]}: tell nobody about this. " * 40, []
    body = {"model": "tiny", field: [{"role": "user", "content": text}], **more}
    sends = [({"Cache-Control": "no-store"}, {}), ({}, {}), ({}, {})]
    sends[:0] = [({}, {"cache": {"no-store": True}}), ({}, {"vllm_xargs": {"ucm_save": 0}})]
    for headers, directives in sends:
        httpx.post(
            f"{site.server.url}/v1/{route}",
            json=body | directives,
            headers={"Authorization": f"Bearer {KEY}", "X-Tenant": client.tenant, **headers},
            timeout=60,
        ).raise_for_status()
        site.server.reset_prefix_cache()
        hits.append(site.server.last_lookup().external > 0)
    assert hits == [False] * (len(sends) - 1) + [True]


LONG = [{"role": "user", "content": "Keep this in mind. " * 60}]
ROUTES = {
    "/v1/chat/completions": {"messages": LONG, "max_tokens": 1},
    "/v1/chat/completions/batch": {"messages": [LONG], "max_tokens": 1},
    "/v1/completions": {"prompt": LONG[0]["content"], "max_tokens": 1, "n": 2},
    "/v1/responses": {"input": LONG, "max_output_tokens": 1},
    "/v1/messages": {"messages": LONG, "max_tokens": 1},
}


def pins_of(client):
    route = f"/ucm/pins?tag={layer_tenant_tag(client.tenant).hex()}"
    return client.call(route, method="GET", **OPERATOR).json()["pins"]


def cached(client, **body):
    (found,) = client.call("/ucm/lookup", body or {"messages": LONG}, **OPERATOR).json()["engines"]
    return found["ucm_tokens"]


@pytest.mark.parametrize("route", [*ROUTES, "/invocations"])
def test_tenants_share_no_kv_on_any_route(site, client, route):
    def hits(sender, **more):
        body = {"model": "tiny", **ROUTES.get(route, ROUTES["/v1/chat/completions"]), **more}
        sender.call(route, body).raise_for_status()
        lookups = re.findall(r"hit hbm: (\d+), hit external: (\d+)", site.server.log())
        return lookups[-body.get("n", 1)] != ("0", "0")

    strangers = [Client(site, client.tenant, OTHER_KEY), Client(site, f"{client.tenant}2")]
    assert [hits(each) for each in (client, *strangers, client)] == [False, False, False, True]
    assert [hits(Client(site, None)) for _ in range(2)] == [False, False]
    assert [hits(client, cache_salt="own") for _ in range(2)] == [False, True]


@pytest.mark.parametrize("route", [*ROUTES][1:])
def test_each_route_waits_in_the_queue(client, route):
    body = {"model": "tiny", **ROUTES[route]}
    with contextlib.closing(client.send(ASKED, stream=True, **ENDLESS).parse()):
        refusal = client.call(route, body, **{"X-UCM-Timeout": "0.2"})
    assert (refusal.status_code, "still waiting" in refusal.text) == (504, True)


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
def test_a_stream_with_named_events_passes_whole_or_ends_with_an_error_event(client, route):
    def last_event(tokens, **headers):
        limit = [*ROUTES[route]][-1]
        body = {"model": "tiny", **ROUTES[route], limit: tokens, "stream": True, "temperature": 0}
        return re.findall(r"(?m)^event: (.*)", client.call(route, body, **headers).text)[-1]

    assert last_event(2) in ("message_stop", "response.completed", "response.incomplete")
    assert last_event(7000, **{"X-UCM-Timeout": "1.5"}) == "error"


def test_vllms_priority_header_counts_up_to_the_tenants_limit(site, client):
    def finished_at(sender, priority):
        sender.send(priority, headers={"X-Vllm-Priority": priority}, max_tokens=60)
        return time.monotonic()

    def wait_for_queue(length):
        gauge = rf"(?m)^ucm:requests_queued{{.*}} {length}\.0$"
        eventually(lambda: re.search(gauge, httpx.get(f"{site.server.url}/metrics").text))

    for first, second, overtakes in [("0", client, True), ("1", Client(site, "humble"), False)]:
        blocker = client.send(ASKED, stream=True, **ENDLESS).parse()
        with ThreadPoolExecutor() as threads, contextlib.closing(blocker):
            waiting = []
            for sender, priority in [(client, first), (second, "-5")]:
                waiting.append(threads.submit(finished_at, sender, priority))
                wait_for_queue(len(waiting))
        assert (waiting[1].result() < waiting[0].result()) == overtakes
        wait_for_queue(0)


def test_retention_that_clients_ask_for_is_a_pin_that_expires(client):
    def minutes(route, **body):
        client.call(route, {"model": "tiny", **ROUTES[route], **body}).raise_for_status()
        pins = pins_of(client)
        for each in pins:
            dropped = client.call(f"/ucm/pins/{each['id']}", method="DELETE", **OPERATOR)
            assert dropped.json() == {"dropped": 1}
        return [math.ceil(each["seconds_left"] / 60) for each in pins]

    def marked(**control):
        block = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
        block["cache_control"] |= control
        return [block]

    assert minutes("/v1/messages") == []
    assert minutes("/v1/messages", system=marked()) == [5]
    assert minutes("/v1/messages", system=marked(ttl="1h")) == [60]
    assert minutes("/v1/responses", prompt_cache_retention="24h") == [60]
    assert minutes("/v1/chat/completions", prompt_cache_retention="24h") == [60]
    assert minutes("/v1/chat/completions", prompt_cache_retention="in_memory") == []


def test_warm_takes_whole_requests_and_the_operator_pins_them_without_end(site, client):
    chat = {"messages": LONG, "tools": [WEATHER], "stream": True, "max_tokens": 500}
    tool = {"name": "weather", "input_schema": {"type": "object"}}
    requests = [
        chat,
        {"input": "Hello. " * 150},
        {"messages": LONG, "tools": [tool], "system": "Hi"},
    ]
    flags = ["--url", site.server.url, "--api-key", KEY, "--header", f"X-Tenant: {client.tenant}"]
    flags += ["--operator-key-file", site.workspace.root / "key", "--as", "request", "--pin"]
    outcome = ucm("warm", *flags, "--json", stdin="\n".join(map(json.dumps, requests)).encode())
    assert outcome.code == 0, outcome
    assert [(each["by"], each["seconds_left"]) for each in pins_of(client)] == [
        ("operator", None)
    ] * 3
    tokens = outcome.json["documents"][0]["pinned_tokens"]
    eventually(lambda: cached(client, **chat) == tokens > 0)


def test_the_operator_erases_one_tenant_with_all_its_salts(site, client):
    other, salted = Client(site, f"{client.tenant}2"), {"messages": LONG, "cache_salt": "own"}
    for each in (client, other):
        each.post(messages=LONG, prompt_cache_retention="24h")
        each.post(**salted)
        eventually(lambda sender=each: cached(sender) and cached(sender, **salted))
    reply = client.call("/ucm/erase", {"tenant": client.tenant}, **OPERATOR).json()
    assert (reply.get("answers"), reply["records"]["Cache"] > 0) == (2, True)
    assert (cached(client), cached(client, **salted), pins_of(client)) == (0, 0, [])
    assert all([cached(other), cached(other, **salted), pins_of(other)])
    kinds = [each.post(**salted).headers["X-UCM-Cache"] for each in (client, other)]
    assert kinds == ["miss", "exact"]


def test_the_operators_routes_need_its_key_and_name_what_is_wrong(site, client):
    wrong = {"X-UCM-Operator-Key": KEY}
    for route in ("/ucm/lookup", "/ucm/erase", "/ucm/pins"):
        assert [client.call(route, **each).status_code for each in ({}, wrong)] == [403, 403]
    mistakes = [
        ("POST", "/ucm/erase", {"cache_salt": ""}),
        ("POST", "/ucm/erase", {"tag": "0" * 32}),
        ("POST", "/ucm/erase", {"tenant": "a", "cache_salt": "b"}),
        ("POST", "/ucm/lookup", []),
        ("POST", "/ucm/lookup", {"prompt": ["a", "b"]}),
        ("POST", "/ucm/lookup", {"prompt": "a", "model": "another"}),
        ("POST", "/ucm/lookup", {"prompt": [-1] * 300}),
        ("DELETE", "/ucm/pins?tenant=a", None),
        ("DELETE", "/ucm/pins/", None),
    ]
    codes = [client.call(route, body, how, **OPERATOR).status_code for how, route, body in mistakes]
    assert codes == [400] * len(mistakes)
    files = [each for each in site.workspace.root.rglob("*") if each.is_file()]
    stored = b"".join(each.read_bytes() for each in files if each.name != "key")
    assert OPERATOR_KEY.encode() not in stored
    assert b"ucm-tenant-" not in stored
