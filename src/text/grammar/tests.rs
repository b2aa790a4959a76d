use std::collections::BTreeSet;
use std::sync::Arc;

use fastrand::Rng;
use hearth_base::Result;

use super::{Matcher, Recognizer, TriggerWatch, Triggers};
use crate::test_vocab::{self, EOS, byte, word};
use crate::{Token, Vocab};

fn vocab() -> Arc<Vocab> {
    test_vocab::with_words(&["ab", "ba", "aab", "abab", "é", "xab", "a"])
}

fn compile(grammar: &str) -> Result<Matcher> {
    Matcher::new(vocab(), grammar.as_bytes(), b"root")
}

fn feed(matcher: &mut Matcher, text: &[u8]) -> Result<()> {
    text.iter().try_for_each(|&value| matcher.accept(byte(value)))
}

fn matches(matcher: &Matcher, text: &str) -> bool {
    let mut matcher = matcher.clone();
    feed(&mut matcher, text.as_bytes()).is_ok() && matcher.is_complete()
}

/// The allowed tokens, on which the bulk and the single check must agree.
fn allowed(matcher: &mut Matcher) -> Vec<Token> {
    let mask = matcher.allowed().unwrap();
    let tokens = -1..=matcher.vocab().len() as Token;
    let singly: Vec<_> = tokens.clone().filter(|&token| matcher.allows(token).unwrap()).collect();
    assert_eq!(singly, tokens.filter(|&token| mask.contains(token)).collect::<Vec<_>>());
    singly
}

fn on_small_stack(test: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(256 << 10).spawn(test).unwrap().join().unwrap();
}

#[test]
fn syntax() {
    for (grammar, good, bad) in [
        (r#"root ::= "a\n\x41\u00e9\U0001F384\"\\""#, "a\nAé🎄\"\\", "a"),
        (r"root ::= [a-c\]-] [^a-c] .", "-d歪", "-a歪"),
        ("# note\n\nroot ::=\n (\"a\" # first\n | \"b\")+ |\n \"c\"\r\n", "abba", "ac"),
        (r#"root ::= "ab"{2} "c"{ 1 , } "d"{1,3} "e"{0}"#, "ababccddd", "ababcdddd"),
        (r#"root ::= "a"{2}{3} "b"?+"#, "aaaaaabb", "aaaa"),
        ("root ::= \"a\"\nroot ::= \"b\" [] \"\"", "b", "a"),
        (r#"root ::= ("a"*)*"#, "aaa", "b"),
        ("root ::= item root | \"\"\nitem ::= [a-b]* \",\"?", "a,,bb", "c"),
    ] {
        let matcher = compile(grammar).unwrap();
        assert!(matches(&matcher, good) && !matches(&matcher, bad), "{grammar}");
    }
}

#[test]
fn bad_grammars_are_refused_with_the_cause() {
    for (grammar, cause) in [
        (r#"root ::= root "a""#, "`root` is left-recursive"),
        ("root ::= gap root \"a\" | \"b\"\ngap ::= (\" \"?)", "left-recursive"),
        ("root ::= root", "left-recursive"),
        ("root ::= other", "`other` is not defined"),
        ("other ::= \"a\"", "`root` is not defined"),
        ("\nroot ::= \"a", "line 2: unfinished"),
        (r#"root ::= ("a""#, "expected `)`"),
        (r#"root ::= "a")"#, "expected a rule name"),
        (r#"root ::= "\q""#, "unknown escape"),
        (r#"root ::= "a" | *"#, "nothing to repeat"),
        (r#"root ::= "a"{3,2}"#, "backwards"),
        (r#"root ::= "a"{2001}"#, "required repeats"),
        ("root ::= <[4294967296]>", "too large"),
        ("root ::= <nope>", "not one token"),
        (&format!("root ::= {}", ".{2000}".repeat(2200)), "elements"),
    ] {
        let error = compile(grammar).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn nested_repeats_add_to_a_grammars_size_and_do_not_multiply_it() {
    let mut matcher = compile(r#"root ::= ((("a"{2000}){2000}){2000}){2000}"#).unwrap();
    assert!(feed(&mut matcher, &[b'a'; 4100]).is_ok() && feed(&mut matcher, b"b").is_err());
}

#[test]
fn a_refused_token_changes_nothing() {
    let mut matcher = compile(r#"root ::= "a""#).unwrap();
    for refused in [EOS, word(0), -1, 1000] {
        assert!(matcher.accept(refused).is_err());
    }
    assert_eq!(allowed(&mut matcher), [byte(b'a'), word(6)]);
    matcher.accept(byte(b'a')).unwrap();
    assert!(matcher.accept(byte(b'a')).is_err());
    assert_eq!(allowed(&mut matcher), [EOS]);
    matcher.reset();
    assert_eq!(allowed(&mut matcher), [byte(b'a'), word(6)]);
}

#[test]
fn characters_may_span_tokens() {
    let mut matcher = compile(r#"root ::= ("é" | "歪")?"#).unwrap();
    assert_eq!(allowed(&mut matcher), [EOS, byte(0xC3), byte(0xE6), word(4)]);
    for (value, next) in [(0xE6, byte(0xAD)), (0xAD, byte(0xAA)), (0xAA, EOS)] {
        matcher.accept(byte(value)).unwrap();
        assert_eq!(allowed(&mut matcher), [next]);
    }
}

#[test]
fn named_tokens_match_only_token_terminals() {
    let mut matcher = compile(&format!("root ::= <s> !<[0-{}]> [ab]+", word(4))).unwrap();
    assert_eq!(allowed(&mut matcher), [1]);
    matcher.accept(1).unwrap();
    assert_eq!(allowed(&mut matcher), [word(5), word(6)]);
    matcher.accept(word(5)).unwrap();
    assert_eq!(allowed(&mut matcher), [word(6)]);
}

#[test]
fn depth_needs_no_stack() {
    on_small_stack(|| {
        let brackets = format!("root ::= {}\"a\"{}", "(".repeat(60_000), ")".repeat(60_000));
        assert!(matches(&compile(&brackets).unwrap(), "a"));
        let nested = compile(r#"root ::= "(" root ")" | "a""#).unwrap();
        assert!(matches(&nested, &format!("{}a{}", "(".repeat(20_000), ")".repeat(20_000))));

        let groups = |depth| format!("{}a{}", "(x|(?!y)".repeat(depth), ")*b".repeat(depth));
        for pattern in [groups(15), groups(15).replace("(?!y)", "")] {
            assert!(Triggers::new(&[], &[pattern.as_bytes()]).is_ok());
        }
        for pattern in [groups(1000), format!("a{}", "*".repeat(20_000)), "((a{1000}){1000}){1000}".into()] {
            assert!(Triggers::new(&[], &[pattern.as_bytes()]).is_err());
        }
    });
}

#[test]
fn ambiguity_stays_polynomial() {
    let matcher = compile(r#"root ::= "a" root "b" | "a" root "c" | "a" root | """#).unwrap();
    assert!(matches(&matcher, &format!("{}{}", "a".repeat(200), "bc".repeat(50))));
}

#[test]
fn a_step_past_the_work_limit_fails_and_the_next_one_works() {
    let (callers, tails) = (["tail \"c\""; 4200].join("|"), ["leaf"; 4200].join("|"));
    let text = format!("root ::= \"a\" ({callers}) | \"b\"\ntail ::= {tails}\nleaf ::= \"d\"");
    let mut matcher = compile(&text).unwrap();
    assert!(feed(&mut matcher, b"a").unwrap_err().to_string().contains("too ambiguous"));
    assert!(matches(&matcher, "b"));
}

#[test]
fn a_full_cache_is_replaced_without_losing_the_place() {
    // Every level of nesting is a new state with a full row, so the cache fills several times.
    let filler: String = (0x100..0x200).filter_map(char::from_u32).collect();
    let mut matcher = compile(&format!(r#"root ::= "(" root ")" | "a" | "{filler}""#)).unwrap();
    let early = matcher.clone();
    let depth = 60_000;
    feed(&mut matcher, format!("{}a{}", "(".repeat(depth), ")".repeat(depth - 1)).as_bytes()).unwrap();
    assert_eq!(allowed(&mut matcher), [byte(b')')]);
    feed(&mut matcher, b")").unwrap();
    assert!(matcher.is_complete() && matches(&early, "(a)"));
    matcher.reset();
    assert!(matches(&matcher, "((a))"));
}

#[test]
fn triggers_start_the_grammar_where_they_point() {
    for (pattern, text, rest) in [
        ("ab", "\u{6b6a}xab", Some("c")),
        (r"\<(z*)x(?!y)(a)", "<xy<xa", Some("bc")),
        (r"^[^]*?é.(a)$", "\né-a", Some("bc")),
        (r"^x|(a)$", "ya", None),
        (r"\w\s(a)", "é a", None),
        (r"[\d\W]{2,3}\S\D(a)", "1-é+a", Some("bc")),
        (r"[^\w\s](a)", "_a a", None),
        (r"[[:digit:]x](a)", "-a1a", Some("bc")),
        (r"[[&]\u00e9(a)", "[éa", Some("bc")),
    ] {
        let mut matcher = compile(r#"root ::= "abc""#).unwrap();
        let mut watch = TriggerWatch::new(Triggers::new(&[], &[pattern.as_bytes()]).unwrap());
        text.bytes().for_each(|value| watch.accept(byte(value), &mut matcher).unwrap());
        assert_eq!(watch.is_waiting(), rest.is_none(), "{pattern}");
        assert!(matches(&matcher, rest.unwrap_or("abc")), "{pattern}");
    }

    // A word may begin inside a token; a trigger token is itself part of the sentence.
    for (triggers, token) in
        [(Triggers::with_words(&[], &[b"(", b"ab"]), word(5)), (Triggers::new(&[word(0)], &[]), word(0))]
    {
        let mut matcher = compile(r#"root ::= "abc""#).unwrap();
        TriggerWatch::new(triggers.unwrap()).accept(token, &mut matcher).unwrap();
        assert!(matches(&matcher, "c"));
    }
    assert!(Triggers::new(&[], &[b"(a"]).is_err());
}

#[test]
fn a_trigger_that_the_grammar_forbids_changes_nothing() {
    for pattern in ["a[bx]", "^a[bx]$"] {
        let mut matcher = compile(r#"root ::= "abc""#).unwrap();
        let mut watch = TriggerWatch::new(Triggers::new(&[byte(b'!')], &[pattern.as_bytes()]).unwrap());
        let accepted = b"!axb".map(|value| watch.accept(byte(value), &mut matcher).is_ok());
        assert!(accepted == [false, true, false, true] && !watch.is_waiting() && matches(&matcher, "c"));
    }
}

#[test]
fn patterns_share_a_limit_on_their_written_out_size() {
    let fit = |patterns: &[&[u8]]| Triggers::new(&[], patterns).is_ok();
    assert!(fit(&[b"(ab){10000}"]) && !fit(&[&b"(ab){10000}"[..]; 2]));
    assert!(fit(&[b"(ab){100}c{500}"]) && !fit(&[b"((ab){100}c){500}"]) && !fit(&[b"a{300}{300}"]));
    for patterns in [&[&b""[..]; 4096][..], &[br"(...........\b){4000}"]] {
        Triggers::new(&[], patterns).unwrap();
    }
}

#[test]
fn the_engines_own_syntax_cannot_hide_a_patterns_size() {
    for (pattern, cause) in [
        (r"(?:\ba){4000000000(?#)}", "kind of group"),
        (r"(?#[)(?:\ba){4000000000}", "kind of group"),
        (r"(?x)(?:(?:\ba{1000}) {1000}) {1000}", "kind of group"),
        (r"[[:\w]]{0,21000}\b", "class name"),
    ] {
        let error = Triggers::new(&[], &[pattern.as_bytes()]).err().unwrap();
        assert!(error.to_string().ends_with(cause), "{error}");
    }
}

/// A grammar over `a` and `b` that is matched straight from its definition.
enum Expression {
    Letter(u8),
    Rule(usize),
    Sequence(Vec<Expression>),
    Choice(Vec<Expression>),
    Repeat(Box<Expression>, usize, Option<usize>),
}

const RULES: [&str; 3] = ["root", "second", "third"];

/// For each rule and start, the ends known to match.
type Spans = Vec<Vec<BTreeSet<usize>>>;

impl Expression {
    fn random(rng: &mut Rng, depth: usize) -> Self {
        let mut parts = |count| (0..count).map(|_| Self::random(&mut rng.fork(), depth - 1)).collect::<Vec<_>>();
        if depth == 0 {
            return if rng.u8(..4) == 0 {
                Self::Rule(rng.usize(..RULES.len()))
            } else {
                Self::Letter(rng.u8(b'a'..=b'b'))
            };
        }
        let mut parts = parts(3);
        let min = rng.usize(..3);
        match rng.u8(..3) {
            0 => Self::Sequence(parts.split_off(rng.usize(..=3))),
            1 => Self::Choice(parts.split_off(rng.usize(..2))),
            _ => Self::Repeat(Box::new(parts.remove(0)), min, rng.bool().then(|| min + rng.usize(..3))),
        }
    }

    fn text(&self) -> String {
        let join = |parts: &[Self], between| parts.iter().map(Self::text).collect::<Vec<_>>().join(between);
        match self {
            Self::Letter(letter) => format!("\"{}\"", char::from(*letter)),
            Self::Rule(rule) => RULES[*rule].into(),
            Self::Sequence(parts) => format!("({})", join(parts, " ")),
            Self::Choice(parts) => format!("({})", join(parts, " | ")),
            Self::Repeat(part, min, Some(max)) => format!("({}){{{min},{max}}}", part.text()),
            Self::Repeat(part, min, None) => format!("({}){{{min},}}", part.text()),
        }
    }

    fn ends(&self, text: &[u8], starts: BTreeSet<usize>, known: &Spans) -> BTreeSet<usize> {
        match self {
            Self::Letter(letter) => {
                starts.iter().filter(|&&at| text.get(at) == Some(letter)).map(|at| at + 1).collect()
            }
            Self::Rule(rule) => starts.iter().flat_map(|&at| &known[*rule][at]).copied().collect(),
            Self::Sequence(parts) => parts.iter().fold(starts, |starts, part| part.ends(text, starts, known)),
            Self::Choice(parts) => parts.iter().flat_map(|part| part.ends(text, starts.clone(), known)).collect(),
            Self::Repeat(part, min, max) => {
                let rounds = std::iter::successors(Some(starts), |starts| Some(part.ends(text, starts.clone(), known)));
                rounds.take(max.unwrap_or(min + text.len()) + 1).skip(*min).flatten().collect()
            }
        }
    }
}

fn derives(rules: &[Expression], text: &[u8]) -> bool {
    let mut known: Spans = vec![vec![BTreeSet::new(); text.len() + 1]; rules.len()];
    loop {
        let ends_of = |rule: &Expression| (0..=text.len()).map(|at| rule.ends(text, [at].into(), &known)).collect();
        let more: Spans = rules.iter().map(ends_of).collect();
        if more == known {
            return known[0][0].contains(&text.len());
        }
        known = more;
    }
}

#[test]
fn random_grammars_match_their_definition() {
    let mut rng = Rng::with_seed(1);
    let mut sentences = 0;
    for _ in 0..300 {
        let rules = RULES.map(|_| Expression::random(&mut rng, 2));
        let text: String =
            RULES.iter().zip(&rules).map(|(name, rule)| format!("{name} ::= {}\n", rule.text())).collect();
        let mut matcher = match compile(&text) {
            Ok(matcher) => matcher,
            Err(error) => {
                assert!(error.to_string().contains("left-recursive"), "{error}");
                continue;
            }
        };
        for _ in 0..12 {
            let sample: String = (0..rng.usize(..6)).map(|_| rng.char('a'..='b')).collect();
            let expected = derives(&rules, sample.as_bytes());
            assert_eq!(matches(&matcher, &sample), expected, "{sample:?} in {text}");
            sentences += usize::from(expected);
        }
        for _ in 0..4 {
            let Some(token) = rng.choice(allowed(&mut matcher)) else { break };
            matcher.accept(token).unwrap();
        }
    }
    assert!(sentences > 200, "{sentences}");
}

#[test]
fn damaged_grammars_and_patterns_compile_or_are_refused() {
    let original = br#"root ::= (item ","?){1,3} | !<[5-9,11]> # end
item ::= [^a-c\x00]* "\u00e9" <s> . root?"#;
    let (vocab, mut rng, mut compiled) = (vocab(), Rng::with_seed(2), 0);
    for round in 0..2000 {
        let mut text = original.to_vec();
        for _ in 0..rng.usize(1..4) {
            let stray = rng.u8(..);
            text[rng.usize(..original.len())] =
                if rng.u8(..4) == 0 { stray } else { original[rng.usize(..original.len())] };
        }
        if let Ok(mut matcher) = Matcher::new(vocab.clone(), &text, b"root") {
            compiled += 1;
            if let Some(token) = rng.choice(allowed(&mut matcher)) {
                matcher.accept(token).unwrap();
            }
        }
        if round % 10 == 0
            && let Err(error) = Triggers::new(&[], &[&text[rng.usize(..text.len())..]])
        {
            assert!(error.to_string().starts_with("grammar trigger pattern"), "{error}");
        }
    }
    assert!(compiled > 50, "{compiled}");
}

#[test]
fn a_recognizer_agrees_with_the_matcher() {
    let (grammar, mut rng) = (r#"root ::= ("a" root "b" | "é")? [ab]{0,2}"#, Rng::with_seed(1));
    let matcher = compile(grammar).unwrap();
    for _ in 0..500 {
        let text: String = (0..rng.usize(..7)).map(|_| rng.choice(['a', 'b', 'é']).unwrap()).collect();
        let mut recognizer = Recognizer::new(grammar.as_bytes(), b"root").unwrap();
        text.chars().for_each(|letter| recognizer.accept(letter.into()).unwrap());
        assert_eq!(recognizer.is_complete(), matches(&matcher, &text), "{text}");
        assert_eq!(recognizer.has_failed(), feed(&mut matcher.clone(), text.as_bytes()).is_err(), "{text}");
    }
    assert!(Recognizer::new(b"root ::= <think>", b"root").is_err());
}
