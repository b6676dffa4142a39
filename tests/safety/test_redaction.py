"""What is redacted and what stays. Every secret here is made up, and is put together when the test runs."""

import base64
import linecache
import random
import shlex
import string
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradsleuth.redaction import known, redact, redact_exception, redact_report, source_files

WORD = "open" + "sesame"
HEX = "".join(random.Random(0).choices("0123456789abcdef", k=40))
RANDOM = "".join(random.Random(1).choices(string.ascii_letters + string.digits, k=34))
FLAT = "MadeUp" + "0" * 28
KEY_MARK = "PRIVATE" + " KEY-----"


@pytest.fixture(autouse=True)
def _forget_known_secrets(monkeypatch):
    monkeypatch.setattr(known, "_latest", known.Replacer(frozenset()))


def filled(template):
    """Return the text with its secret put in, and that secret."""
    mark, secret = next(
        pair for pair in (("@W", WORD), ("@H", HEX), ("@R", RANDOM), ("@F", FLAT)) if pair[0] in template
    )
    return template.replace(mark, secret), secret


def lines_of(code):
    linecache.cache["/project/quoted.py"] = (len(code), None, code.splitlines(keepends=True), "/project/quoted.py")
    return [source_files.line("/project/quoted.py", number + 1) for number in range(len(code.splitlines()))]


@pytest.mark.parametrize(
    "template",
    [
        "--hf-token @W",
        "--hf_token=@W",
        "--token @W",
        "--api-key=@W",
        "--apiKey @W",
        "--password 'two words @W'",
        "'--password=two words @W'",
        "--key @H",
        "--wandb-key @W",
        "db.password=@W",
        "++logger.wandb.api_key=@W",
        "'+db={user:me,password:@W}'",
        "env PGPASSWORD=@W python train.py",
        "bash -c 'WANDB_API_KEY=@W python train.py'",
        "bash -lc 'export HF_TOKEN=\"@W\"; python train.py'",
        "bash -c 'wandb login @H && python train.py --secret @W'",
        "bash -c 'wandb login x && python train.py --secret @W'",
        "bash -c 'curl -u me:@W https://example.org'",
        "curl -u me:@W",
        "wandb login @H",
        "python -c 'login(\"@W\")'",
        "-H 'Authorization: Bearer @W'",
        "-H 'authorization: Basic @W=='",
        "-H 'X-Api-Key: @W'",
        "-H 'Cookie: theme=dark; id=@W'",
        "--env=AWS_SECRET_ACCESS_KEY=@W",
        '--config \'{"lr": 0.1, "password": "@W"}\'',
        "--store 'Server=db;Uid=me;Pwd=@W;'",
        "--data s3://me:@W@bucket.example/x",
        "--data 'https://bucket.example/x?X-Amz-Signature=@W&X-Amz-Date=1'",
        "--notify @W@example.org",
        "hf_@F",
        "@R",
    ],
)
def test_a_secret_in_a_command_is_redacted(template):
    command, secret = filled(template)
    found = redact(["python", *shlex.split(command), "--lr", "0.1"], "command")
    assert secret not in str(found) and found[-2:] == ["--lr", "0.1"]
    assert redact(found, "command") == found


@pytest.mark.parametrize(
    "command",
    [
        "python -u train.py --max-tokens 512 --tokenizer gpt2 --pad-token '<pad>' --eos_token_id 2 --key loss",
        f"torchrun --rdzv-endpoint host:29500 train.py --revision {HEX} --use_auth_token --seed 1",
        "python train.py --model meta-llama/Llama-3.1-8B-Instruct --base TinyLlama/TinyLlama-1.1B-Chat-v1.0",
        "python train.py --token-file ~/.cache/token --credentials /etc/keys/service.json --num-token 4096",
        "python train.py model.token_mixer=attention data.label_key=input_ids run=123e4567-e89b-12d3-a456-426614174000",
        "python train.py --out /Workspace/Users/jane@example.org/runs --repo git@github.com:acme/model.git",
        "bash -c 'TOKENIZERS_PARALLELISM=false HF_TOKEN=$HF_TOKEN python train.py --first-pass warmup'",
        "python train.py --data https://example.org:8080/a@b/set.tar?download=true --initializer_token toy",
    ],
)
def test_an_ordinary_command_stays(command):
    assert redact(shlex.split(command), "command") == shlex.split(command)


@pytest.mark.parametrize(
    "template",
    [
        *(f'x = load("{start}@F")' for start in ("hf_", "ghp_", "github_pat_", "sk-proj-", "xoxb-", "glpat-", "AIza")),
        'x = load("eyJ@F.e30.c2ln")',
        'x = load("@R")',
        'x = load("https://drive.example/d/@R/view")',
        'x = load(name, token="@W")',
        "x = load(name, use_auth_token='@W').eval()",
        'x = load(token=os.environ.get("HF_TOKEN") or "@W")',
        'x = load(os.getenv("HF_TOKEN", "@W"))',
        'x = load(headers={"Authorization": "Bearer @W"})',
        'x = load(headers={"X-Api-Key": b"@W"})',
        'x = load(auth=("me", "@W"))',
        'x = load(\'{"password": "@W"}\')',
        'x = load("{\\"password\\": \\"@W\\"}")',
        'x = load(f"{host}/x?token=@W")',
        'x = load(f"postgresql://me:@W@{host}/x")',
        'x = load("postgresql://me:a/b@c@W@db.example/x")',
        'x = load("https://blob.example/x?sv=2020&sig=@W")',
        'x = load("https://hooks.slack.com/services/T0/B0/@W")',
        'x = load("@W@example.org")',
        'wandb.login(key="@H")',
        'connect(key="@H")',
        'login("@W")',
        'os.environ["WANDB_API_KEY"] = "@W"',
        'self.db_password: str | None = "@W"',
        'def load(name, secret: Optional[str] = "@W"):',
        'parser.add_argument("--token", type=str, default="@W")',
        'run(["upload", "--api-key", "@W"])',
        'os.system("upload --api-key @W")',
        'assert password == "@W"',
        "loss.backward()  # token: hf_@F",
        "loss.backward()  # password: @W",
        "loss.backward()  # the password is @W1",
        "loss.backward()  # ask @W@example.org",
        'x = load(token="@W',
        'x = load(\n    name,\n    token=\n        "@W",\n)',
        'API_KEY = (\n    "first"\n    "@W"\n)',
        'password = \\\n    "@W"',
        'settings = {\n    "secret":\n        "@W",\n}',
        'secret = """\n@W\n"""',
        f'x = """-----BEGIN RSA {KEY_MARK}\n@W\n-----END RSA {KEY_MARK}"""',
    ],
)
def test_a_secret_in_code_is_redacted(template):
    code, secret = filled(template)
    *found, last = lines_of(f"{code}\nmode = 'train'\n")
    assert secret not in str(found) and last == "mode = 'train'"
    if len(found) == 1:  # An earlier release's record has the line alone, and `compare` pairs lines by their text.
        assert found == [redact(code, "source")] == redact(found, "source")


@pytest.mark.parametrize(
    "code",
    [
        'x = load(tokenizer="gpt2", pad_token="<pad>", mask_token="[MASK]", sep_token="separator", eos_token_id=2)',
        'best = max(rows, key="loss"); state.pop(key="encoder.layer1.0.conv1.weight"); f(key="resnet50x4")',
        'x = load("Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4", "Qwen2VLForConditionalGeneration", "x86_64-linux-gnu")',
        f'x = load("/data/ImageNet2012/ILSVRC2012_img_train/n01440764_10026.JPEG", revision="{HEX}")',
        'x = load(token=args.token, api_key=key, password=os.environ["DB_PASSWORD"], secret=read("vault"))',
        "scores = q@k.mT + x@self.weight + h@model.fc.weight + a@b.to(device)  # one pass: attention scores",
        'x = load("HuggingFaceM4/Idefics3-8B-Llama3", "Wav2Vec2BertForXVector", "MiniMaxM2ForCausalLM")',
        'print("dist_token is 1.25e-05, secret_head.weight: frozen, and the password is wrong")',
        'if token == "the": mode = "training"',
        'for token in ("<s>", "</s>"): add(token, kind="special")',
        'headers = {"Authorization": f"Bearer {token}", "Accept": "application/json"}',
        'parser.add_argument("--token", help="the access token is optional")',
        'config = dict(token_pooling="average", forward_pass="chunked", author="someone", num_key_value_heads=8)',
        'alphabet = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"',
        'log({"val/recall@10": recall, "map@0.5": score})  # gradsleuth: ignore[loop/missing-step]',
    ],
)
def test_ordinary_code_stays(code):
    assert lines_of(code) == [code] == [redact(code, "source")]
    assert redact_report(f"12 | {code}") == f"12 | {code}"


def test_nearly_every_random_key_is_redacted_whatever_it_is_called():
    generator = random.Random(0)
    keys = [base64.b64encode(generator.randbytes(30)).decode() for _ in range(1000)]
    assert sum(redact(f"connect({key!r})", "source") == "connect('REDACTED')" for key in keys) >= 990


def test_values_from_the_environment_and_the_arguments_are_redacted_anywhere(monkeypatch):
    secrets = {"WANDB_API_KEY": HEX, "ACME_KEY": "made.up.1", "DB_PASSWORD": "training"}
    others = {"TOKENIZERS_PARALLELISM": "false", "HF_TOKEN_PATH": "/home/me/token", "LABEL_KEY": "input_ids"}
    for name, value in (secrets | others | {"DATABASE_URL": "mysql://me:made.up.2@db/x"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "argv", ["train.py", "--token", "made.up.3"])
    assert redact(f"x{HEX}x made.up.1 made.up.2 made.up.3 'training'") == "xREDACTEDx" + " REDACTED" * 3 + " 'REDACTED'"
    assert redact(["python", "training", HEX], "command") == ["python", "REDACTED", "REDACTED"]
    assert redact(text := "training 'false' '/home/me/token' 'input_ids'") == text
    monkeypatch.delenv("WANDB_API_KEY")
    assert redact(HEX) == "REDACTED"


def test_what_an_exception_quotes_is_redacted_unless_it_is_a_name():
    assert redact_exception("KeyError: 'Jane'") == "KeyError: 'REDACTED'"
    assert redact_exception("OSError: can't read 'scans/Jane Doe.png'") == "OSError: can't read 'REDACTED'"
    assert redact_exception(text := "AttributeError: 'NoneType' object has no attribute 'grad'") == text


PIECES = [*"\"'\\\n #=:,()[]{}@/?&-.", '"""', "token", "password", "--key", "://", "a.bc", "f", "Bearer ", RANDOM, WORD]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_is_accepted_and_code_keeps_its_lines(text):
    assert redact(text, "source").count("\n") == text.count("\n")
    assert len(redact([text, "-c", text], "command")) == 3


@pytest.mark.parametrize("piece", ["a", "a.", "a@", "sk-", "key=", "--key ", "://", "?a", "'\\", "(", " ", "<", "-u a"])
def test_a_huge_line_is_redacted(piece):
    """A pattern that went back over the line at each position would not finish."""
    text = f"token={piece * (100_000 // len(piece))} hf_{FLAT}"
    assert FLAT not in redact(text) + redact(f"# {text}", "source") + redact(text, "command")
