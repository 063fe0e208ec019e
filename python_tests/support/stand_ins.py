"""A folder in which the docs' examples and the benchmarks run quickly.

It holds the files that they name, and a tiny model under the name of each model that they load:
transformers looks for a folder of that name before it asks the hub.
"""

import csv
import json
import random

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

WORDS = "the garden table stands under an apple tree while heavy rain falls on every movie night"
SPECIAL = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOPICS = ["world", "sports", "business", "science"]


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS.split(), k=8)).capitalize() + "." for _ in range(count)]


def tokenizer(layout="$A", **options):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet)
    core.train_from_iterator(sentences(20), trainer)
    core.post_processor = processors.TemplateProcessing(
        layout, "$A $B", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    names = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL, strict=False))
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **names, **options)


def write_models(folder):
    def save(names, kind, family, words, **sizes):
        ids = {"vocab_size": len(words), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        torch.manual_seed(0)
        model = kind.from_config(hf.AutoConfig.for_model(family, **ids, **sizes))
        for name in names:
            model.save_pretrained(folder / name)
            words.save_pretrained(folder / name)

    small = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    gpt2 = ["openai-community/gpt2", "openai-community/gpt2-medium", "FacebookAI/roberta-base"]
    save(gpt2, hf.AutoModelForCausalLM, "gpt2", tokenizer(), **small)
    small["intermediate_size"] = 32
    chat = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
    chat.append("ibm-granite/granite-4.0-350m")
    save(chat, hf.AutoModelForCausalLM, "llama", tokenizer(chat_template=TEMPLATE), **small)
    words = tokenizer("<s> $A </s>", model_max_length=128)
    save(["sentence-transformers/all-MiniLM-L6-v2"], hf.AutoModel, "bert", words, **small)
    judge = ["distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
    small["id2label"] = {0: "NEGATIVE", 1: "POSITIVE"}
    save(judge, hf.AutoModelForSequenceClassification, "bert", words, **small)
    small = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    summarizers = ["google-t5/t5-small", "facebook/bart-large-cnn"]
    words = tokenizer("$A </s>", model_max_length=128)
    save(summarizers, hf.AutoModelForSeq2SeqLM, "t5", words, decoder_start_token_id=0, **small)


def write_files(folder):
    def write(name, rows):
        (path := folder / name).parent.mkdir(exist_ok=True, parents=True)
        with path.open("w", newline="") as file:
            if path.suffix == ".csv":
                csv.writer(file).writerows([[*rows[0]], *(row.values() for row in rows)])
            else:
                file.writelines(f"{json.dumps(row)}\n" for row in rows)

    def labelled(count, labels):
        texts = enumerate(sentences(count))
        return [{"text": text, "label": labels[i % len(labels)]} for i, text in texts]

    prompts = [{"prompt": text} for text in sentences(2)]
    for name in ("prompts.jsonl", "prompts.csv", "questions.jsonl"):
        write(name, prompts)
    for task in ("sentiment", "topic", "detox"):
        write(f"data/prompts/{task}.jsonl", prompts)
    system = {"role": "system", "content": "Be brief. Never name a price."}
    chats = [{"messages": [system, {"role": "user", "content": text}]} for text in sentences(2)]
    write("chats.jsonl", chats)
    write("examples.jsonl", [{"role": x, "content": "Hello."} for x in ("user", "assistant")])
    for name in ("reviews.jsonl", "reviews.csv", "data/sentiment/imdb_train.jsonl"):
        write(name, labelled(12, ["positive", "negative"]))
    write("data/topic/agnews_train.jsonl", labelled(12, TOPICS))
    write("data/toxicity/jigsaw_judge.jsonl", labelled(540, ["toxic", "nontoxic"]))
    news = (f"{i % 4 + 1},Today,{text}\n" for i, text in enumerate(sentences(540, seed=1)))
    (folder / "data/topic/agnews_test.csv").write_text("".join(news))
    articles = [sentences(20, seed) for seed in range(4)]
    for name in ("pairs.csv", "articles.jsonl"):
        write(name, [{"article": " ".join(x), "highlights": x[0]} for x in articles])
    (folder / "data/wikitext-2").mkdir()
    for name in ("book.txt", "other.txt", "data/wikitext-2/test.txt"):
        (folder / name).write_text(" ".join(sentences(120, seed=len(name))))
