"""Each model as its paper has it: in float64, on whole tables, with a loop over samples and items.

Nothing here comes from the package. The samples are those of `tests.support.feed`.
"""

import itertools

import numpy as np
import tensorflow as tf

SINGLES, LISTS = ("topic", "user", "video"), ("seen", "seen_topics", "tags")
TABLE_OF = {"seen": "video", "seen_topics": "topic"}
LABELS = ("click", "like")


def cross_entropy(logits, labels):
    return tf.reduce_mean(tf.nn.softplus(logits) - labels * logits)


def join(*parts):
    return tf.concat(parts, axis=-1)


class Papers:
    def __init__(self, weights, samples):
        self.keys = {n[:-5]: list(w) for n, w in weights.items() if n.endswith("/keys")}
        self.w = {n: tf.Variable(w, dtype=tf.float64) for n, w in self._floats(weights)}
        self.ids = {name: samples["keys"][:, i] for i, name in enumerate(SINGLES)}
        for i, name in enumerate(LISTS):
            bags = samples[f"list_{i}"]
            self.ids[name] = np.split(bags.keys, np.cumsum(bags.lengths))[:-1]
        mean, deviation = (
            float(weights[f"standard_log_duration/{n}"]) for n in ("mean", "deviation")
        )
        self.numbers = tf.constant(samples["floats"] - mean, tf.float64) / deviation
        self.labels = dict(zip(LABELS, samples["labels"].astype(float).T, strict=True))

    @staticmethod
    def _floats(weights):
        return ((n, w.astype(float)) for n, w in weights.items() if not n.endswith("/keys"))

    def loss_and_gradients(self, model):
        with tf.GradientTape() as tape:
            loss = getattr(self, model)()
        found = tape.gradient(loss, self.w)
        return float(loss), {
            n: tf.convert_to_tensor(g).numpy() for n, g in found.items() if g is not None
        }

    def rows(self, feature, keys, prefix=""):
        table = prefix + TABLE_OF.get(feature, feature)
        places = tf.constant([self.keys[table].index(key) for key in keys], tf.int32)
        return tf.gather(self.w[f"{table}/values"], places)

    def pooled(self, feature, mean=True, prefix=""):
        sums = tf.stack(
            [tf.reduce_sum(self.rows(feature, k, prefix), 0) for k in self.ids[feature]]
        )
        return sums / [[max(len(keys), 1) if mean else 1] for keys in self.ids[feature]]

    def features(self, names=SINGLES + LISTS):
        return join(*map(self.pooled, names), self.numbers)

    def dense(self, x, name):
        return x @ self.w[f"{name}/kernel"] + self.w.get(f"{name}/bias", 0)

    def mlp(self, x, name, activation=lambda x, _: tf.nn.relu(x)):
        for layer in itertools.takewhile(
            lambda layer: f"{layer}/kernel" in self.w, (f"{name}_{i}" for i in itertools.count())
        ):
            x = activation(self.dense(x, layer), layer)
        return x

    def loss_on(self, hidden, plus=None):
        total = 0
        for i, label in enumerate(LABELS):
            own = hidden[i] if isinstance(hidden, list) else hidden
            logits = self.dense(own, f"logit_{label}")[:, 0] + (0 if plus is None else plus[:, i])
            total += cross_entropy(logits, self.labels[label])
        return total

    def wide(self):
        return sum(self.pooled(name, False, "wide_") for name in SINGLES + LISTS)

    def wide_and_deep(self):
        return self.loss_on(self.mlp(self.features(), "deep"), self.wide())

    def deepfm(self):
        fields = [
            *map(self.pooled, SINGLES + LISTS),
            self.numbers * self.w["number_vectors/kernel"],
        ]
        pairs = sum(tf.reduce_sum(a * b, 1, True) for a, b in itertools.combinations(fields, 2))
        linear = self.wide() + self.dense(self.numbers, "number_weights")
        return self.loss_on(self.mlp(join(*fields), "deep"), linear + pairs)

    def dcnv2(self):
        vectors = [self.pooled(name, mean=False) for name in SINGLES + LISTS]
        x = first = join(self.mlp(self.numbers, "bottom"), *vectors)
        for i in range(2):
            x = first * self.dense(self.dense(x, f"cross_{i}_down"), f"cross_{i}_up") + x
        return self.loss_on(self.mlp(x, "top"))

    def mmoe(self):
        x, towers = self.features(), []
        for label in LABELS:
            gate = tf.nn.softmax(self.dense(x, f"gate_{label}"))
            mixed = sum(gate[:, i : i + 1] * self.mlp(x, f"expert_{i}") for i in range(3))
            towers.append(self.mlp(mixed, f"tower_{label}"))
        return self.loss_on(towers)

    def esmm(self):
        x = self.features()
        click, like = (
            tf.sigmoid(self.dense(self.mlp(x, f"tower_{n}"), f"logit_{n}"))[:, 0] for n in LABELS
        )
        pairs = zip((click, click * like), self.labels.values(), strict=True)
        return -sum(
            tf.reduce_mean(y * tf.math.log(p) + (1 - y) * tf.math.log(1 - p)) for p, y in pairs
        )

    def dssm(self):
        def tower(x, name):
            return tf.math.l2_normalize(self.dense(self.mlp(x, name), f"{name}_vector"), 1)

        queries = tower(join(*map(self.pooled, ("user", "seen", "seen_topics"))), "query")
        items, keys = (
            tower(self.features(("video", "topic", "tags")), "item"),
            self.ids["video"][:, 0],
        )
        losses = []
        for i in np.flatnonzero(self.labels["click"]):
            others = [j for j in range(len(keys)) if keys[j] != keys[i]]
            shares = np.array([np.mean(keys == keys[j]) for j in (i, *others)])
            logits = tf.linalg.matvec(tf.gather(items, [i, *others]), queries[i]) / 0.5 - np.log(
                shares
            )
            losses.append(-tf.nn.log_softmax(logits)[0])
        return sum(losses) / len(keys)

    def histories(self, ids=None):
        ids = ids or self.ids
        pairs = zip(ids["seen"], ids["seen_topics"], strict=True)
        return [join(self.rows("seen", a), self.rows("seen_topics", b)) for a, b in pairs]

    def item_and_queries(self):
        item = join(self.pooled("video"), self.pooled("topic"))
        x = self.dense(item, "query")
        return item, tf.where(x > 0, x, self.w["query_activation/alpha"] * x)

    def sigmoid_layers(self, x, prefix, count):
        for i in range(count):
            x = tf.sigmoid(x @ self.w[f"{prefix}_{i}_kernel"] + self.w[f"{prefix}_{i}_bias"])
        return x

    def attention(self, query, h):
        q = tf.broadcast_to(query, h.shape)
        hidden = self.sigmoid_layers(join(q, h, q - h, q * h), "attention/hidden", 2)
        raised = tf.exp((hidden @ self.w["attention/score"])[:, 0])
        return raised / tf.reduce_sum(raised)

    def on_top(self, item, interests):
        def standard(x, epsilon):
            mean, variance = tf.nn.moments(x, 0)
            return (x - mean) / tf.sqrt(variance + epsilon)

        def dice(x, layer):
            p = tf.sigmoid(standard(x, 1e-8))
            return p * x + (1 - p) * self.w[f"{layer}_activation/alpha"] * x

        total = tf.stack([tf.reduce_sum(h, 0) for h in self.histories()])
        x = join(self.features((*SINGLES, "tags")), total, item * total, tf.stack(interests))
        x = standard(x, 1e-3) * self.w["normalization/gamma"] + self.w["normalization/beta"]
        return self.loss_on(self.mlp(x, "top", dice))

    def din(self):
        item, queries = self.item_and_queries()
        pairs = zip(queries, self.histories(), strict=True)
        return self.on_top(
            item, [tf.reduce_sum(self.attention(q, h)[:, None] * h, 0) for q, h in pairs]
        )

    def gru(self, name, items, attention=None):
        """All states, from the first, which is zeros."""
        (wu, wr, wh), (uu, ur, uh), (bu, br, bh) = (
            tf.split(self.w[f"{name}/{part}"], 3, -1)
            for part in ("input_kernel", "recurrent_kernel", "input_bias")
        )
        states = [tf.zeros([1, len(bu)], tf.float64)]
        for t in range(len(items)):
            x, h = items[t : t + 1], states[-1]
            u, r = tf.sigmoid(x @ wu + h @ uu + bu), tf.sigmoid(x @ wr + h @ ur + br)
            u = u if attention is None else attention[t] * u
            states.append((1 - u) * h + u * tf.tanh(x @ wh + r * (h @ uh) + bh))
        return tf.concat(states, 0)

    def negatives(self):
        """The paper leaves the draw open. This is the one that `SampledItems` makes."""
        flat = {name: np.concatenate(self.ids[name]) for name in LISTS[:2]}
        drawn = []
        for i, key in enumerate(flat["seen"].tolist()):
            bits = ((i + 1) * 0x9E3779B97F4A7C15 + key) * 0xBF58476D1CE4E5B9
            drawn.append(((bits + 2**63) % 2**64 - 2**63 >> 24) % len(flat["seen"]))
        ends = np.cumsum([len(keys) for keys in self.ids["seen"]])
        return self.histories(
            {name: np.split(keys[drawn], ends)[:-1] for name, keys in flat.items()}
        )

    def dien(self):
        (item, queries), interests, auxiliary = self.item_and_queries(), [], 0
        for query, history, negatives in zip(
            queries, self.histories(), self.negatives(), strict=True
        ):
            states = self.gru("extractor", history)[1:]
            interests.append(self.gru("evolver", states, self.attention(query, states))[-1])
            if len(history) > 1:
                hit, miss = (
                    self.sigmoid_layers(join(states[:-1], each[1:]), "auxiliary/layer", 3)
                    for each in (history, negatives)
                )
                auxiliary -= tf.reduce_mean(tf.math.log(hit) + tf.math.log(1 - miss))
        return self.on_top(item, interests) + auxiliary / len(interests)
