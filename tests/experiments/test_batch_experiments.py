"""The experiments that change a batch find each fault however it is written, and accept correct programs."""

# ruff: noqa: E501
import textwrap

import pytest
from experimenting import checked
from programs import alarms, status

SAMPLES, SEGMENTS, LATER = "model/reads-other-samples", "model/reads-other-segments", "model/reads-later-tokens"
READS, COUNTS = "model/reads-padding", "loss/counts-padding"
WINDOW, ORDER, TERMS = "loss/depends-on-accumulation", "data/order-matters", "loss/terms-scale-apart"
EXPERIMENTS = [SAMPLES, SEGMENTS, LATER, READS, COUNTS, WINDOW, ORDER, TERMS]

PROGRAM = """
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence as pack, pad_packed_sequence as unpack, pad_sequence
attend, ce = F.scaled_dot_product_attention, F.cross_entropy
def padded(size=6, longest=14, fixed=False, shortest=3):
    n = torch.randint(shortest, longest + 1, (size,))
    mask = torch.arange(longest if fixed else int(n.max())) < n[:, None]
    return torch.randint(1, 20, mask.shape) * mask, mask, n
def classes(*shape):
    return torch.randint(20, shape or (6,))
def pooled(h, mask):
    return (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
def make(step):
{data}
class Net(nn.Module):
    def __init__(m):
        super().__init__()
        m.emb, m.lin, m.head = nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 20)
{layers}
    def forward(m, {arguments}):
{forward}
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
for step, ({names}) in enumerate({source}):
{loss}
    loss.backward()
    if step % {window} == {window} - 1:
        optimizer.step()
        optimizer.zero_grad()
"""


def program(data, forward, loss, layers="pass", window=1, source="map(make, range(60))"):
    """`data` and `forward` are a line of names and then a body. Lines are divided by " // "."""
    (names, *data), (arguments, *forward) = data.split(" // "), forward.split(" // ")

    def block(lines, depth):
        return textwrap.indent("\n".join(lines), " " * depth)

    return PROGRAM.format(
        data=block(data, 4),
        forward=block(forward, 8),
        layers=block(layers.split(" // "), 8),
        loss=block(loss.split(" // "), 4),
        names=names,
        arguments=arguments,
        window=window,
        source=source,
    )


TEXT = "ids, mask, n, y // return *padded(), classes()"
FIXED = "ids, mask, n, y // return *padded(fixed=True), classes()"
LEFT = "ids, mask, n, y // ids, mask, n = padded() // return ids.flip(1), mask.flip(1), n, classes()"
AUDIO = "ids, mask, n, y // _, mask, n = padded(6, 48, False, 16) // return torch.randn(*mask.shape, 8) * mask[..., None], mask, n, classes()"
TAGS = "ids, mask, y // ids, mask, n = padded(fixed=True) // return ids, mask, ids * 7 % 20"
STREAM = "ids, y // t = classes(6, 13) // return t[:, :-1], t[:, 1:]"
SERIES = "ids, y // t = torch.randn(6, 13, 8) // return t[:, :-1], t[:, 1:]"
TABLE = "x, y // return torch.randn(6, 8), classes()"
VIEWS = "a, b // return torch.randn(6, 8), torch.randn(6, 8)"
IMAGES = "x, y // return F.pad(torch.rand(6, 2, 4, 4), (2, 2, 2, 2)), classes()"
UNEVEN = "ids, mask, y // ids, mask, n = padded(4, (5, 30)[step % 2]) // return ids, mask, ids * 7 % 20"
PACKED = " // t, segments = classes(2, 13), (torch.arange(12) / 4).long().repeat(2, 1) // return t[:, :-1], t[:, 1:], "

ENCODER = "m.enc = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)"
PLACES = ENCODER + " // m.pos = nn.Parameter(torch.randn(14, 8))"
GRU = "m.rnn = nn.GRU(8, 8, batch_first=True)"
BOTH_WAYS = "m.rnn = nn.LSTM(8, 4, batch_first=True, bidirectional=True)"
MLP = "x // return m.head(m.lin(x).tanh())"
TAGGER = "ids // return m.head(m.emb(ids))"
CAUSAL = "ids // h = m.emb(ids) // return m.head(attend(h, h, h, is_causal=True))"
PEEKING = "ids // h = m.emb(ids) // return m.head(attend(h, h, h))  # here"
PACK = "p = pack(m.emb(ids), n, True, False)"
SORT = "n, order = n.sort(descending=True)  # here // h = m.rnn(pack(m.emb(ids[order]), n, True))[1][0]"
CLASSIFY = "loss = ce(model(x), y)"
NEXT = "loss = ce(model(ids).flatten(0, 1), y.flatten())"
TOKENS = "each = ce(model(ids).transpose(1, 2), y, reduction='none')"
GATHERED = "loss = -model(ids).log_softmax(-1).gather(-1, y[..., None]).mean()"


def classifier(body, layers="pass", data=TEXT):
    return program(data, f"ids, mask, n // {body}", "loss = ce(model(ids, mask, n), y)", layers)


def language(body, layers="pass", loss=NEXT, data=STREAM):
    return program(data, f"ids // {body}", loss, layers)


def packed(marks, mask):
    body = f"ids, marks // h = m.emb(ids) // return m.head(attend(h, h, h, {mask}))  # here"
    return program("ids, y, marks" + PACKED + marks, body, "loss = ce(model(ids, marks).flatten(0, 1), y.flatten())")


def collated(collate, forward=MLP, loss=CLASSIFY, names="x, y"):
    source = "torch.utils.data.DataLoader(list(zip(inputs, labels)), 12, collate_fn=make, drop_last=True)"
    return program(
        f"{names} // x, y = torch.utils.data.default_collate(step) // {collate}", forward, loss, source=source
    )


def speech(pooling):
    data = "x, n, y, k // _, mask, n = padded(6, 40, False, 16) // k = torch.randint(2, 5, (6,))"
    data += " // return torch.randn(*mask.shape, 8) * mask[..., None], n, classes(int(k.sum())) % 19 + 1, k"
    loss = "loss = F.ctc_loss(model(x, n).log_softmax(-1).transpose(0, 1), y, n, k)"
    return program(data, f"x, n // {pooling}", loss, BOTH_WAYS)


def translator(memory_mask):
    data = "src, tgt // return padded()[0], padded(longest=9)[0]"
    body = "src, tgt // memory = m.enc(m.emb(src), src_key_padding_mask=src == 0)"
    body += " // causal = torch.ones(tgt.shape[1], tgt.shape[1]).triu(1).bool()"
    body += f" // return m.head(m.dec(m.emb(tgt), memory, causal, memory_key_padding_mask={memory_mask}))  # here"
    loss = "loss = ce(model(src, tgt[:, :-1]).transpose(1, 2), tgt[:, 1:], ignore_index=0)"
    return program(data, body, loss, ENCODER + " // m.dec = nn.TransformerDecoderLayer(8, 2, 16, batch_first=True)")


# Each correct program has the experiments that must have had the evidence to pass.
CORRECT = {
    "masked mean": (classifier("return m.head(pooled(m.emb(ids), mask))"), SAMPLES, READS, COUNTS, ORDER),
    "masked attention": (
        classifier("return m.head(m.enc(m.emb(ids), src_key_padding_mask=~mask)[:, 0])", ENCODER),
        READS,
    ),
    "masked attention of one length": (
        classifier("return m.head(m.enc(m.emb(ids) + m.pos, src_key_padding_mask=~mask)[:, 0])", PLACES, FIXED),
        READS,
    ),
    "mask from the ids at one length": (
        classifier("return m.head(m.enc(m.emb(ids) + m.pos, src_key_padding_mask=ids == 0)[:, 0])", PLACES, FIXED),
    ),
    "flattened at one length": (
        classifier("return m.out(m.emb(ids).flatten(1))", "m.out = nn.Linear(112, 20)", FIXED),
    ),
    "zero embedding for padding": (
        classifier("return m.head(m.emb(ids).sum(1) / n[:, None])", "m.emb = nn.Embedding(20, 8, 0)"),
        READS,
    ),
    "packed both ways": (classifier(f"{PACK} // return m.head(torch.cat([*m.rnn(p)[1][0]], 1))", BOTH_WAYS), READS),
    "unpacked and pooled": (
        classifier(f"{PACK} // return m.head(pooled(unpack(m.rnn(p)[0], True)[0], mask))", BOTH_WAYS),
        READS,
    ),
    "last real step": (classifier("return m.head(m.rnn(m.emb(ids))[0][range(len(n)), n - 1])", GRU), READS),
    "sorted and put back": (classifier(f"{SORT} // return m.head(h[order.argsort()])", GRU), SAMPLES, ORDER),
    "sorted by value": (
        program(TABLE, MLP, "order = x[:, 0].argsort() // loss = ce(model(x[order]), y[order])"),
        SAMPLES,
    ),
    "time first": (
        program(
            "ids, n, y // ids, _, n = padded() // return ids.T, n, classes()",
            "ids, n // return m.head(m.rnn(pack(m.emb(ids), n, False, False))[1][0])",
            "loss = ce(model(ids, n), y)",
            "m.rnn = nn.GRU(8, 8)",
        ),
        SAMPLES,
        READS,
    ),
    "left padding with positions from the mask": (
        classifier(
            "h = m.emb(ids) + m.pos[mask.cumsum(1) - 1] // return m.head(m.enc(h, src_key_padding_mask=~mask)[:, -1])",
            PLACES,
            LEFT,
        ),
        READS,
    ),
    "first pad token as the end token": (
        program(
            "ids, mask // return padded(fixed=True)[:2]",
            CAUSAL,
            "each = ce(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:], reduction='none')"
            " // loss = each[mask[:, :-1]].mean()",
        ),
        COUNTS,
        LATER,
    ),
    "source and target": (translator("src == 0"), READS, COUNTS, LATER),
    "flat CTC targets": (speech("return m.head(unpack(m.rnn(pack(x, n, True, False))[0], True)[0])"), READS),
    "subsampled speech": (
        classifier(
            "h, keep = m.conv(ids.mT).mT, mask[:, :-2:2] // h = m.enc(h, src_key_padding_mask=~keep) // return h",
            ENCODER + " // m.conv = nn.Conv1d(8, 8, 3, 2)",
            AUDIO,
        ).replace("ce(model(ids, mask, n), y)", "ce(pooled(model(ids, mask, n), mask[:, 2::2]), y % 8)"),
    ),
    "ignored labels": (program(TAGS, TAGGER, "loss = ce(model(ids).mT, y.masked_fill(~mask, -100))"), COUNTS),
    "masked language model": (
        program(
            "ids, mask // return padded()[:2]",
            "ids, mask // return m.head(m.enc(m.emb(ids), src_key_padding_mask=~mask))",
            "hide = (torch.rand(ids.shape) < 0.6) & mask // loss = ce(model(ids.masked_fill(hide, 1), mask)[hide], ids[hide])",
            ENCODER,
        ),
    ),
    "prefix language model": (
        language(
            "h, t = m.emb(ids), torch.arange(12) // return m.head(attend(h, h, h, (t <= t[:, None]) | (t < 5)))",
            loss="loss = ce(model(ids)[:, 4:].mT, y[:, 4:])",
        ),
    ),
    "sentence autoencoder": (
        program(
            "ids, // return classes(6, 13),",
            "ids // z = m.rnn(m.emb(ids))[1] // return m.head(m.rnn(m.emb(ids[:, :-1]), z)[0])",
            "loss = ce(model(ids).mT, ids[:, 1:])",
            GRU,
        ),
    ),
    "gathered causal loss": (program(STREAM, CAUSAL, GATHERED), LATER),
    "causal convolution in bfloat16": (
        language(
            "with torch.autocast('cpu'): // \treturn m.head(m.conv(F.pad(m.emb(ids).mT, (2, 0))).mT).float()",
            "m.conv = nn.Sequential(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.Dropout())",
        ).replace("\t", "    "),
        LATER,
        SAMPLES,
    ),
    "forecast": (language("return m.rnn(ids)[0]", GRU, "loss = F.mse_loss(model(ids), y)", SERIES), LATER),
    "experts with a balance loss": (
        language(
            "h = m.emb(ids).flatten(0, 1) // p = m.lin(h)[:, :2].softmax(-1) // out = torch.zeros_like(h)"
            " // for i in (0, 1): out[p.argmax(1) == i] = (m.experts[i](h) * p[:, i, None])[p.argmax(1) == i]"
            " // return m.head(out).view(*ids.shape, 20), (p.mean(0) * F.one_hot(p.argmax(1), 2).float().mean(0)).sum()",
            "m.experts = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])",
            "scores, balance = model(ids) // loss = ce(scores.mT, y) + 0.01 * balance",
        ),
        LATER,
        TERMS,
    ),
    "segments kept apart": (packed("segments", "(marks[:, None] == marks[..., None]).tril()"), SEGMENTS),
    "tokens that count up": (
        program(
            "ids, y // t = (classes(6, 1) + torch.arange(15)) % 19 + 1 // t[:, :14] *= padded(fixed=True)[1] // return t[:, :13], t[:, 1:14]",
            CAUSAL,
            "loss = ce(model(ids).mT, y, ignore_index=0)",
        ),
        LATER,
    ),
    "copying task": (
        program(
            "src, tgt, y // t = classes(6, 10) // return t, t[:, :-1].clone(), t[:, 1:]",
            "src, tgt // return m.head(m.rnn(m.emb(tgt), m.rnn(m.emb(src))[1])[0])",
            "loss = ce(model(src, tgt).mT, y)",
            GRU,
        ),
        LATER,
    ),
    "tags that end as the mask does": (
        program(
            "mask, ids, y // ids, mask, n = padded(12, fixed=True) // return mask.long(), ids, ids * mask.roll(-1, 1)",
            "ids, mask // return m.head(m.enc(m.emb(ids), src_key_padding_mask=mask == 0))",
            "loss = ce(model(ids, mask).mT, y.masked_fill(mask == 0, -100))",
            ENCODER,
        ),
        READS,
    ),
    "model that returns the scores of its targets": (
        program(
            "ids, // return classes(6, 13),",
            "ids // h = m.emb(ids) // h = m.head(attend(h, h, h, is_causal=True))[:, :-1].log_softmax(-1)"
            " // return h.gather(-1, ids[:, 1:, None])[..., 0]",
            "loss = -model(ids).mean()",
        ),
        LATER,
    ),
    "grid of positions": (
        program(
            "ids, row, column, y // t = torch.arange(12).repeat(6, 1) // return classes(6, 12), (t / 4).long(), t % 4, classes()",
            "ids, row, column // return m.head(m.enc(m.emb(ids) + m.emb(row) + m.emb(column)))",
            "loss = ce(model(ids, row, column).mean(1), y)",
            ENCODER,
        ),
    ),
    "weights for each sequence": (
        program(UNEVEN, TAGGER, f"{TOKENS} // loss = ((each * mask).sum(1) / mask.sum(1)).mean() / 2", window=2),
        WINDOW,
    ),
    "summed tokens": (program(UNEVEN, TAGGER, f"{TOKENS} // loss = (each * mask).sum() / 100", window=2), WINDOW),
    "preference pairs": (
        program(
            UNEVEN,
            TAGGER,
            f"{TOKENS} // a, b = (each * mask).sum(1).chunk(2) // loss = F.softplus(a - b).mean()",
            window=2,
        ),
    ),
    "advantages within a group": (
        program(
            UNEVEN + ", torch.randn(4)",
            TAGGER,
            f"{TOKENS} // loss = ((each * mask).sum(1) / mask.sum(1) * (r - r.mean()) / r.std()).mean()",
            window=2,
        ).replace("(ids, mask, y) in", "(ids, mask, y, r) in"),
    ),
    "dice loss": (
        program(
            "x, y // return torch.randn(4, 8), (torch.rand(4, 20) < (0.1, 0.6)[step % 2]).float()",
            MLP,
            "p = model(x).sigmoid() // loss = 1 - 2 * (p * y).sum() / (p.sum() + y.sum()) + F.binary_cross_entropy(p, y)",
            window=2,
        ),
    ),
    "short last batch": (
        program(
            "x, y // n = 2 if step % 4 == 3 else 6 // return torch.randn(n, 8), classes(n)", MLP, CLASSIFY, window=2
        ),
        WINDOW,
    ),
    "in-batch negatives": (
        program(
            VIEWS,
            "a, b // return m.lin(a) @ m.lin(b).T",
            "s, t = model(a, b), torch.arange(len(a)) // loss = ce(s, t) + ce(s.T, t)",
        ),
    ),
    "distances by broadcasting": (
        program(
            VIEWS,
            "a, b // a, b = m.lin(a), m.lin(b) // return (a.square().sum(1, True) + b.square().sum(1) - 2 * a @ b.T).amin(1)",
            "loss = model(a, b).mean()",
        ),
    ),
    "mixup": (
        program(
            TABLE, MLP, "s = model(0.7 * x + 0.3 * x.roll(1, 0)) // loss = 0.7 * ce(s, y) + 0.3 * ce(s, y.roll(1))"
        ),
    ),
    "triplets from collate_fn": (
        collated(
            "return x, y", loss="a, p, n = model(x).view(-1, 3, 20).unbind(1) // loss = F.triplet_margin_loss(a, p, n)"
        ),
    ),
    "negative pairs from collate_fn": (
        collated(
            "return x, torch.cat([x[:6], x[6:].roll(1, 0)]), (torch.arange(12) < 6).long()",
            "x, z // return m.head(m.lin(x) * z)",
            "loss = ce(model(x, z), y)",
            "x, z, y",
        ),
    ),
    "ghost batch norm": (
        program(
            TABLE,
            "x // return m.head(torch.cat([m.norm(h) for h in m.lin(x).chunk(2)]))",
            CLASSIFY,
            "m.norm = nn.BatchNorm1d(8)",
        ),
    ),
    "minibatch deviation": (
        program(TABLE, "x // h = m.lin(x) // return m.head(h + h.view(2, -1, 8).std(0).repeat(2, 1))", CLASSIFY),
    ),
    "window attention over blank borders": (
        program(
            IMAGES,
            "x // h = x.view(-1, 2, 4, 2, 8).permute(0, 2, 1, 3, 4).reshape(-1, 4, 8)"
            " // return m.head(m.enc(h).view(len(x), -1, 8).mean(1))",
            CLASSIFY,
            ENCODER,
        ),
        SAMPLES,
    ),
    "graphs": (
        program(
            "x, edges, graph, y // g = torch.arange(6).repeat_interleave(3) // e = torch.arange(18)"
            " // return torch.randn(18, 8), torch.stack([e, g * 3]), g, classes()",
            "x, edges, graph // h = m.lin(x) // h = h.index_add(0, edges[1], h[edges[0]])"
            " // return m.head(torch.zeros(6, 8).index_add(0, graph, h))",
            "loss = ce(model(x, edges, graph), y)",
        ),
    ),
    "diffusion": (
        program(
            TABLE,
            "x, t // return m.lin(x + m.emb(t))",
            "t, e = classes(len(x)), torch.randn_like(x) // loss = F.mse_loss(model(x + e * t[:, None] / 20, t), e)",
        ),
        SAMPLES,
    ),
    "variational autoencoder": (
        program(
            TABLE,
            "x // z = m.lin(x) // return m.head(z + torch.randn_like(z))[:, :8], z",
            "r, z = model(x) // loss = (F.mse_loss(r, x, reduction='sum') + z.square().sum()) / len(x)",
        ),
        TERMS,
    ),
    "physics-informed": (
        program(
            TABLE,
            MLP,
            "x.requires_grad_() // u = model(x) // d = torch.autograd.grad(u.sum(), x, create_graph=True)[0]"
            " // loss = d.square().mean() + u[:1].square().mean()",
        ),
    ),
    "table with trailing zeros": (
        program("x, y // return padded(6, 8, True)[0].float() / 9, classes()", MLP, CLASSIFY),
    ),
    "penalty divided by the batch size": (
        program(TABLE, MLP, "loss = ce(model(x), y) + model.lin.weight.square().sum() / len(x)"),
    ),
    "penalty beside a scaled mean": (
        program(TABLE, MLP, "loss = ce(model(x), y) / len(x) + 1e-4 * model.lin.weight.square().sum()"),
    ),
}

# Each fault is reported on the line that ends in "# here".
FAULTS = {
    "no mask": (READS, classifier("return m.head(m.enc(m.emb(ids))[:, 0])  # here", ENCODER)),
    "no mask at one length": (
        READS,
        classifier("return m.head(m.enc(m.emb(ids) + m.pos)[:, 0])  # here", PLACES, FIXED),
    ),
    "inverted mask": (
        READS,
        classifier("return m.head(m.enc(m.emb(ids), src_key_padding_mask=mask)[:, 0])  # here", ENCODER, FIXED),
    ),
    "mask added to the scores": (
        READS,
        classifier(
            "h = m.emb(ids) / 2 // h = attend(h, h, h, mask[:, None].float())  # here // return m.head(h[:, 0])"
        ),
    ),
    "last step": (READS, classifier("return m.head(m.rnn(m.emb(ids))[0][:, -1])  # here", GRU)),
    "last step after unpacking": (
        READS,
        classifier(f"{PACK} // return m.head(unpack(m.rnn(p)[0], True)[0][:, -1])", GRU),
    ),
    "both ways without packing": (
        READS,
        classifier("h = m.rnn(m.emb(ids))[0]  # here // return m.head(pooled(h, mask))", BOTH_WAYS),
    ),
    "maximum over padding": (READS, classifier("h = m.emb(ids).amax(1)  # here // return m.head(h)")),
    "normalised over padding": (
        READS,
        classifier(
            "h = F.instance_norm(m.lin(ids).mT).mT  # here // return m.head(pooled(h.relu(), mask))", data=AUDIO
        ),
    ),
    "left padding without positions": (
        READS,
        classifier("return m.head(pooled(m.emb(ids) + m.pos[: ids.shape[1]], mask))", PLACES, LEFT),
    ),
    "no mask for the memory": (READS, translator("None")),
    "speech with flat targets": (READS, speech("return m.head(m.rnn(x)[0])  # here")),
    "padded series without lengths": (
        READS,
        program(
            "x, y // return pad_sequence([torch.randn(n, 8) for n in padded(6, 9 + step % 3 * 9)[2]], True), classes()",
            "x // return m.head(m.rnn(x)[0][:, -1])  # here",
            CLASSIFY,
            GRU,
        ),
    ),
    "padding in the cross entropy": (COUNTS, program(TAGS, TAGGER, NEXT + "  # here")),
    "padding in a gathered loss": (COUNTS, program(TAGS, TAGGER, GATHERED + "  # here")),
    "padding in a squared error": (
        COUNTS,
        program(AUDIO, "x // return m.lin(x)", "loss = F.mse_loss(model(ids), ids)  # here"),
    ),
    "mask times a reduced loss": (
        COUNTS,
        program(TAGS, TAGGER, "loss = (ce(model(ids).mT, y) * mask).sum() / mask.sum()  # here"),
    ),
    "masked mean of each micro-batch": (
        WINDOW,
        program(UNEVEN, TAGGER, f"{TOKENS} // loss = (each * mask).sum() / mask.sum() / 2  # here", window=2),
    ),
    "picked tokens of each micro-batch": (
        WINDOW,
        program(UNEVEN, TAGGER, "loss = ce(model(ids)[mask], y[mask]) / 4  # here", window=4),
    ),
    "mask of the answers in each micro-batch": (
        WINDOW,
        program(
            "ids, mask, y // return classes(4, 12), torch.arange(12).repeat(4, 1) > (5, 9, 1, 5)[step % 4], classes(4, 12)",
            TAGGER,
            f"{TOKENS} // loss = (each * mask).sum() / mask.sum()  # here",
            window=4,
        ),
    ),
    "sorted and not put back": (ORDER, classifier(f"{SORT} // return m.head(h)", GRU)),
    "inputs sorted alone": (ORDER, collated("return x[x.norm(dim=1).argsort()], y  # here")),
    "labels sorted alone": (ORDER, collated("return x, y.sort().values  # here")),
    "inputs filtered alone": (
        ORDER,
        collated("x = torch.stack([a for a in x if a[0] > -0.5])  # here // return x, y[: len(x)]"),
    ),
    "recurrent layer along the batch": (
        SAMPLES,
        language("return m.head(m.rnn(m.emb(ids))[0])  # here", "m.rnn = nn.GRU(8, 8)"),
    ),
    "attention along the batch": (
        SAMPLES,
        program(
            "x, y // return torch.randn(6, 5, 8), classes()",
            "x // return m.head(m.enc(x).mean(1))  # here",
            CLASSIFY,
            "m.enc = nn.TransformerEncoderLayer(8, 2, 16)",
        ),
    ),
    "softmax over the batch": (SAMPLES, program(TABLE, "x // return m.head(m.lin(x).softmax(0))  # here", CLASSIFY)),
    "view in place of a transpose": (
        SAMPLES,
        program(TABLE, "x // h = m.lin(x).T.contiguous().view(-1, 8)  # here // return m.head(h)", CLASSIFY),
    ),
    "broadcast in the model": (
        SAMPLES,
        program(TABLE, "x // h = m.lin(x)[:, None] + x.tanh()  # here // return m.head(h.mean(1))", CLASSIFY),
    ),
    "convolution on both sides": (
        LATER,
        language("return m.head(m.conv(m.emb(ids).mT).mT)  # here", "m.conv = nn.Conv1d(8, 8, 3, padding=1)"),
    ),
    "causal mask off by one": (
        LATER,
        language("h = m.emb(ids) // return m.head(attend(h, h, h, torch.ones(12, 12).tril(1) > 0))  # here"),
    ),
    "gathered loss": (LATER, program(STREAM, PEEKING, GATHERED)),
    "one-hot loss": (LATER, program(STREAM, PEEKING, "loss = -(model(ids).log_softmax(-1) * F.one_hot(y, 20)).mean()")),
    "picked targets": (LATER, program(STREAM, PEEKING, "loss = ce(model(ids)[y > 0], y[y > 0])")),
    "forecast both ways": (
        LATER,
        language("return m.rnn(ids)[0]  # here", BOTH_WAYS, "loss = (model(ids) - y).abs().mean()", SERIES),
    ),
    "segment ids": (SEGMENTS, packed("segments", "is_causal=True")),
    "cumulative lengths": (SEGMENTS, packed("torch.tensor([0, 5, 12, 20, 24])", "is_causal=True")),
    "term averaged twice": (
        TERMS,
        program(TABLE, MLP, "s = model(x) // penalty = s.abs().mean()  # here // loss = ce(s, y) + penalty / len(x)"),
    ),
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_program_draws_no_warning(name):
    code, *passing = CORRECT[name]
    run = checked(code, select=EXPERIMENTS)
    assert [(each.message, each.details) for each in alarms(run)] == []
    assert [(rule, status(run, rule)) for rule in passing if status(run, rule)[0] != "passed"] == []


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_found_on_its_line(name):
    rule, code = FAULTS[name]
    run = checked(code, select=[rule])
    assert [each.rule for each in alarms(run)] == [rule], status(run, rule)
    assert "# here" in alarms(run)[0].location.source or "# here" not in code, alarms(run)[0].location.source


@pytest.mark.parametrize(("name", "advice"), [("no mask", "pass "), ("inverted mask", "polarity")])
def test_fix_tells_a_missing_mask_from_a_wrong_one(name, advice):
    assert advice in checked(FAULTS[name][1], select=[READS]).findings[0].fix


def test_padding_in_the_loss_of_a_model_with_one_length_draws_a_note():
    run = checked(program(TAGS, "ids // return m.head(m.emb(ids) + m.pos)", NEXT, PLACES), select=[COUNTS])
    assert [each.severity for each in run.findings] == ["note"]


def test_padding_that_cannot_be_seen_is_not_called_absent():
    data = "ids, mask, n, y // return classes(6, 14), *padded(fixed=True)[1:], classes()"
    run = checked(classifier("return m.head(pooled(m.emb(ids), mask))", data=data), select=[READS])
    assert status(run, READS)[0] == "not_checked"


def test_later_tokens_are_real_ones_when_the_pad_token_is_the_ignored_index():
    code = """
model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
lengths = torch.tensor([3, 12, 7, 9])[:, None]
for ids in torch.randint(1, 20, (30, 4, 12)) * (torch.arange(12) < lengths):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:], ignore_index=0).backward()
    optimizer.step()
"""
    (entry,) = checked(code, select=["model/reads-later-tokens"]).coverage
    assert entry.status == "passed" and "the last 6 tokens" in entry.detail, entry
