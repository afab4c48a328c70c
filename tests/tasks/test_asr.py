"""A transcript's language, and what it must fit. Whisper's own tokenizer says which labels are right."""

import copy
import json
import shutil

import pytest
from huggingface_hub import snapshot_download

from mmprep.errors import UsageError, settings_in
from tests.support.checkpoints import WHISPER
from tests.support.media import chirp, write_sound
from tests.support.rows import reasons

GERMAN, CHINESE, ENGLISH = "guten morgen", "今天天气很好", "it is a fine day"


@pytest.fixture
def speech(tmp_path):
    write_sound(tmp_path / "a.wav", chirp(4, 16_000))
    return lambda text=GERMAN, **fields: {"audio": "a.wav", "text": text, **fields}


@pytest.fixture
def assert_outcomes(build, processor):
    """Build rows, each given with its language as Whisper names it, or with its reason for a reject."""
    tokenizer = copy.deepcopy(processor(WHISPER).tokenizer)

    def check(cases, **settings):
        dataset = build([row for row, _ in cases], WHISPER, **settings)
        rejects = {line: outcome for line, (_, outcome) in enumerate(cases, 1) if outcome.startswith("bad_")}
        assert reasons(dataset) == rejects
        for number, line in enumerate(dataset.samples["line"].to_pylist()):
            row, outcome = cases[line - 1]
            language, _, task = outcome.partition(":")
            tokenizer.set_prefix_tokens(language, task or "transcribe", predict_timestamps="<|0.00|>" in row["text"])
            assert dataset.sample(number)["labels"][0].tolist() == tokenizer(row["text"]).input_ids[1:], row
        return dataset

    return check


def test_no_language_is_assumed(build, speech, assert_outcomes):
    with pytest.raises(UsageError, match=r"audio\.language"):
        build([speech(), speech(native_language="en")], WHISPER, recipe="whisper")
    assert not (build.out / "media").exists()
    assert_outcomes([(speech(), "german")], audio__language="Deutsch")
    assert_outcomes([(speech(), "bad_language"), (speech(language="de"), "german")])
    for settings in ({"audio__language": "elvish"}, {"audio__language": "de", "audio__overlong": "cut"}):
        with pytest.raises(UsageError, match=r"audio\.(language|overlong)"):
            build([speech()], WHISPER, **settings)


def test_an_english_only_checkpoint_needs_no_language(build, speech, processor, tmp_path):
    folder = tmp_path / "english"
    shutil.copytree(snapshot_download(WHISPER, allow_patterns=["*.json", "*.txt"]), folder)
    (folder / "generation_config.json").write_text(json.dumps({"is_multilingual": False}))
    rows = [speech(ENGLISH), speech(ENGLISH, language="en-GB"), speech(language="de"), speech(CHINESE)]
    dataset, tokenizer = build(rows, folder), processor(WHISPER).tokenizer
    assert reasons(dataset) == {3: "bad_language", 4: "bad_language"}
    for number in range(2):
        assert tokenizer.decode(dataset.sample(number)["labels"][0]) == f"<|notimestamps|>{ENGLISH}<|endoftext|>"


def test_languages_are_understood_as_people_write_them(speech, assert_outcomes):
    spellings = {
        "german": ["<|de|>", "deu", "ger", "German", "Deutsch", "de_DE.UTF-8", " DE "],
        "chinese": ["Mandarin Chinese", "cmn_hans_cn", "zh-CN", "中文", "Chinese (Simplified)", "cn"],
        "tagalog": ["Filipino", "fil_ph", "tl", "Tagalog"],
        "norwegian": ["nb-NO", "nob", "Norwegian Bokmål"],
        "nynorsk": ["nn-NO"],
        "javanese": ["jv", "jw"],
        "english": ["eng_Latn", "Indian English"],
        "portuguese": ["Brazilian Portuguese"],
        "bad_language": ["xx", "de-en", "German English", "Hindi-English", "mixed", "Klingon", "yue", 3],
    }
    texts = {"chinese": CHINESE}
    assert_outcomes(
        [(speech(texts.get(name, "ja"), language=each), name) for name, own in spellings.items() for each in own]
    )


def test_a_language_key_is_known_by_its_words(speech, assert_outcomes):
    says_german = [
        {"text_language": "<|de|>"},
        {"meta": {"lang": "de"}},
        {"source_lang": "de", "target_lang": "German"},
        {"audioLanguageCode": "deu"},
        {"srclang": "de"},
        {"info": {"language": {"code": "de", "score": 0.9}}},
        {"languages": ["de"]},
        {"language": "de", "languages": ["en", "de"], "lang_id": 19, "locale": "de-AT"},
        {"language": "de", "native_language": "tr", "speaker": {"language": "fr"}, "l1_lang": "it"},
        {"language": "auto", "spoken_lang": "de"},
    ]
    says_nothing = [{"native_language": "de"}, {"slang": "no"}, {"language_family": "Germanic"}, {"lang_score": "1"}]
    doubtful = [{"language": "de", "meta": {"lang": "fr"}}, {"zork_language": "de"}, {"languages": ["en", "de"]}]
    cases = [(speech(**fields), "german") for fields in says_german]
    cases += [(speech(**fields), "dutch") for fields in says_nothing]
    cases += [(speech(**fields), "bad_language") for fields in doubtful]
    cases += [(speech(audio_lang="de", text_lang="en", task="translate"), "german:translate")]
    assert_outcomes(cases, audio__language="nl")


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({"zork_language": "de"}, "german"),
        ({"language": "de", "detected_language": "nl"}, "german"),
        ({"lang": "fr", "text_language": "de"}, "german"),
        ({"audio_language": "de", "text_language": "en"}, "german:translate"),
    ],
)
def test_the_setting_of_a_reject_builds_the_row(fields, outcome, speech, assert_outcomes):
    dataset = assert_outcomes([(speech(**fields), "bad_language"), (speech(language="de"), "german")])
    assert_outcomes([(speech(**fields), outcome)], **settings_in(dataset.rejects["message"][0].as_py()))


def test_the_script_fits_the_language(speech, assert_outcomes):
    fitting = [
        ("我用iPhone打了一个call给manager", "chinese"),
        ("OK", "chinese"),
        ("iPhone 15 Pro", "japanese"),
        ("コーヒーを飲みます", "japanese"),
        ("大韓民國은 민주공화국이다", "korean"),
        ("मुझे यह movie बहुत interesting लगी", "hindi"),
        ("добро јутро", "serbian"),
        ("dobro jutro", "serbian"),
        ("he said 你好 to me", "english"),
        ("1984", "russian"),
        ("[background noise] да", "russian"),
        ("", "greek"),
    ]
    unfitting = [(CHINESE, "en"), ("доброе утро", "de"), (ENGLISH, "zh"), (GERMAN, "ru"), (CHINESE, "ko")]
    cases = [(speech(text, language=name), name) for text, name in fitting]
    cases += [(speech(text, language=name), "bad_language") for text, name in unfitting]
    cases += [(speech(CHINESE), "bad_language"), (speech("kya haal hai", language="hi-Latn"), "hindi")]
    cases += [(speech(ENGLISH, language="zh", task="translate"), "chinese:translate")]
    cases += [(speech(CHINESE, language="zh", task="translate"), "bad_language")]
    assert_outcomes(cases, audio__language="en")


def test_somebody_can_say_the_transcript_in_the_time(speech, assert_outcomes):
    # Each takes about nine seconds to read aloud. In four, that is faster than an auctioneer.
    english = "He hoped there would be stew for dinner, turnips and carrots and bruised potatoes and fat mutton pieces"
    chinese = "今天天气很好，我们打算下午一起去公园散步，然后再到附近的饭馆吃晚饭。"
    cases = [(speech(english), "english"), (speech(chinese, language="zh"), "chinese")]
    cases += [(row | {"duration": 1}, "bad_transcript") for row, _ in cases]
    cases += [(speech("Yes. [a long pause, with a door slamming in the background]", duration=0.2), "english")]
    cases += [(speech("<|0.00|> Yes<|3.00|>"), "english"), (speech("<|0.00|> Yes<|9.00|>"), "bad_transcript")]
    assert_outcomes(cases, audio__language="en")


def test_a_control_token_is_that_token_or_a_reject(build, speech, processor):
    silent = [speech("<|nospeech|>"), speech(" <|nocaptions|>", language="de")]
    others = [speech(text, language="de") for text in ("<|endoftext|>", "Ja <|nospeech|>", "<|de|> Ja")]
    dataset, tokenizer = build(silent + others, WHISPER), processor(WHISPER).tokenizer
    assert reasons(dataset) == dict.fromkeys((3, 4, 5), "bad_transcript")
    # Whisper's decoder finds its token for no speech right before <|notimestamps|>.
    no_speech = tokenizer.convert_tokens_to_ids("<|notimestamps|>") - 1
    for number in range(2):
        assert dataset.sample(number)["labels"][0].tolist() == [no_speech, tokenizer.eos_token_id]


def test_a_transcript_that_a_chat_model_is_trained_on_fits_its_time_too(build, speech):
    long = "a dog barks, and then a door is slammed somewhere far away in the house"
    described = {"audio": "a.wav", "caption": long, "offset": 0, "duration": 0.5}
    rows = [speech(long), speech(long, offset=0, duration=0.5), described]
    assert reasons(build(rows, "qwen2_audio")) == {2: "bad_transcript"}
    assert not reasons(build(rows, "qwen2_audio", prompt__caption_question="Describe this sound."))
