use fastrand::Rng;

use super::*;
use crate::test_vocab::{self, EOS, byte, word};

/// What `sampler` leaves of candidates with these logits.
fn run(sampler: &mut dyn Sampler, logits: &[f32]) -> Vec<Candidate> {
    let mut buffer = Vec::new();
    let mut candidates = Candidates::from_logits(logits, &mut buffer).unwrap();
    sampler.apply(&mut candidates).unwrap();
    candidates.to_vec()
}

fn survivors(mut sampler: Box<dyn Sampler>, probabilities: &[f32]) -> Vec<Token> {
    let logits: Vec<_> = probabilities.iter().map(|p| p.ln()).collect();
    run(&mut *sampler, &logits).iter().filter(|c| c.logit.is_finite()).map(|c| c.id).collect()
}

fn logits_after(mut sampler: Box<dyn Sampler>, history: &[Token], logits: &[f32]) -> Vec<f32> {
    history.iter().for_each(|&token| sampler.accept(token).unwrap());
    run(&mut *sampler, logits).iter().map(|candidate| candidate.logit).collect()
}

fn dry_with(breaker: Option<Token>) -> Box<dyn Sampler> {
    let mut breakers = Breakers::default();
    breaker.into_iter().for_each(|token| breakers.insert(token, &[]));
    dry(DrySettings { multiplier: 1.0, base: 2.0, allowed_length: 2, window: 64 }, || Ok(breakers)).unwrap()
}

fn one_of_each() -> Vec<Box<dyn Sampler>> {
    let vocab = test_vocab::with_words(&[]);
    vec![
        greedy(),
        dist(1),
        top_k(3),
        top_k(200),
        top_p(0.9, 2),
        min_p(0.1, 2),
        typical(0.5, 1),
        temp(0.0),
        temp_ext(0.8, 0.5, 1.0),
        xtc(1.0, 0.1, 1, 1),
        top_n_sigma(1.0),
        mirostat(300, 1, 5.0, 0.1, 100),
        mirostat_v2(1, 5.0, 0.1),
        adaptive_p(0.3, 0.9, 1),
        penalties(4, 1.2, 0.1, 0.1),
        logit_bias(vec![(1, 1.0), (-5, 1.0)]),
        dry_with(None),
        infill(vocab.clone()),
        grammar(vocab, b"root ::= [a-z]*", b"root", None).unwrap(),
    ]
}

#[test]
fn truncating_samplers_keep_what_their_definitions_say() {
    let p = [0.1, 0.4, 0.2, 0.3];
    assert_eq!(survivors(top_k(2), &p), [1, 3]);
    assert_eq!(survivors(top_p(0.75, 1), &p), [1, 3, 2]);
    assert_eq!(survivors(top_p(0.1, 2), &p), [1, 3]);
    assert_eq!(survivors(min_p(0.45, 1), &p), [1, 2, 3]);
    assert_eq!(survivors(min_p(0.9, 2), &p), [1, 3]);
    assert_eq!(survivors(typical(0.45, 1), &p), [3, 2]);
    assert_eq!(survivors(xtc(1.0, 0.25, 1, 0), &p), [3, 2, 0]);
    assert_eq!(survivors(top_n_sigma(1.0), &p), [1, 3]);
    assert_eq!(survivors(temp(0.0), &p), [1]);
}

#[test]
fn ranking_agrees_with_a_full_sort() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..200 {
        let logits: Vec<f32> = (0..rng.usize(1..600)).map(|_| rng.i16(..) as f32).collect();
        let k = rng.usize(1..300);
        let mut expected = logits.clone();
        expected.sort_by(|a, b| b.total_cmp(a));
        expected.truncate(k);
        assert_eq!(logits_after(top_k(k as i32), &[], &logits), expected);
    }
}

#[test]
fn penalties_count_only_the_window() {
    let logits = logits_after(penalties(3, 2.0, 0.5, 0.25), &[0, 1, 2, 2], &[4.0, -4.0, 4.0]);
    assert_eq!(logits, [4.0, -8.75, 0.75]);
}

#[test]
fn dry_penalises_the_continuation_up_to_a_breaker() {
    let history = [0, 1, 2, 3, 0, 1, 2];
    assert_eq!(logits_after(dry_with(None), &history, &[0.0; 4]), [0.0, 0.0, 0.0, -2.0]);
    assert_eq!(logits_after(dry_with(Some(0)), &history, &[0.0; 4]), [0.0, 0.0, 0.0, -1.0]);
    assert_eq!(logits_after(dry_with(Some(3)), &history, &[0.0; 4]), [0.0; 4]);
}

#[test]
fn infill_pools_prefixes_and_ends_readily() {
    let vocab = test_vocab::with_words(&["hel", "hell", "hello", "other"]);
    let mut p = vec![0.0; vocab.len()];
    p[word(0) as usize..].copy_from_slice(&[0.15, 0.45, 0.15, 0.25]);
    assert_eq!(survivors(infill(vocab.clone()), &p), [word(1)]);
    p[EOS as usize] = 0.01;
    assert_eq!(survivors(infill(vocab), &p), [EOS]);
}

#[test]
fn dist_follows_the_probabilities() {
    let mut chain = Chain::new(vec![dist(7)]);
    let logits = [0.1f32.ln(), f32::NEG_INFINITY, 0.9f32.ln(), f32::NAN];
    let mut counts = [0; 4];
    (0..4000).for_each(|_| counts[chain.sample(&logits).unwrap() as usize] += 1);
    assert!((340..460).contains(&counts[0]) && counts[0] + counts[2] == 4000, "{counts:?}");
}

#[test]
fn forks_carry_on_and_resets_start_over() {
    let logits: Vec<f32> = (0..50).map(|index| (index as f32).sin()).collect();
    let draw = |chain: &mut Chain| (0..20).map(|_| chain.sample(&logits).unwrap()).collect::<Vec<_>>();
    for selector in [dist(3), mirostat(50, 3, 4.0, 0.1, 20), mirostat_v2(3, 4.0, 0.1)] {
        let mut chain = Chain::new(vec![penalties(8, 1.5, 0.0, 0.0), xtc(0.5, 0.03, 1, 9), selector]);
        let first = draw(&mut chain);
        let mut fork = Chain::new(vec![chain.fork()]);
        let second = draw(&mut chain);
        assert_ne!(first, second);
        assert_eq!(draw(&mut fork), second);
        chain.reset();
        assert_eq!((draw(&mut chain), chain.seed()), (first, Some(3)));
    }
    assert_ne!(dist(RANDOM_SEED).seed(), Some(RANDOM_SEED));
}

#[test]
fn no_logits_make_a_sampler_panic_or_select_out_of_range() {
    let mut rng = Rng::with_seed(2);
    let odd = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN, 0.0, -0.0, 1.0];
    let mut samplers = one_of_each();
    let mut buffer = Vec::new();
    for _ in 0..3000 {
        let len = rng.choice([0, 1, 2, 30, 300]).unwrap();
        let pool = &odd[rng.usize(..odd.len())..];
        let pool = &pool[..rng.usize(1..=pool.len())];
        let logits: Vec<f32> = (0..len).map(|_| *rng.choice(pool).unwrap()).collect();
        let mut candidates = Candidates::from_logits(&logits, &mut buffer).unwrap();
        for _ in 0..3 {
            let sampler = rng.choice(&mut samplers).unwrap();
            candidates.selected = None;
            sampler.apply(&mut candidates).unwrap();
            assert!(candidates.selected.is_none_or(|index| index < candidates.len()), "{:?}", sampler.name());
            sampler.accept(byte(rng.u8(b'a'..=b'c'))).unwrap();
        }
    }
}

#[test]
fn a_mask_after_a_sort_leaves_the_rest_selectable() {
    for selector in [greedy(), dist(1), mirostat(3, 1, 5.0, 0.1, 3), mirostat_v2(1, 5.0, 0.1), adaptive_p(0.5, 0.9, 1)]
    {
        let mut chain = Chain::new(vec![top_k(2), logit_bias(vec![(2, f32::NEG_INFINITY)]), selector]);
        assert_eq!(chain.sample(&[1.0, 2.0, 3.0]), Ok(1));
    }
}

#[test]
fn nan_after_a_sort_is_ruled_out_and_infinity_takes_everything() {
    let mut chain = Chain::new(vec![top_k(3), logit_bias(vec![(0, f32::NAN)]), dist(1)]);
    assert_eq!(chain.sample(&[30.0, 20.0, 0.0]), Ok(1));
    let mut buffer = Vec::new();
    let mut candidates = Candidates::from_logits(&[f32::INFINITY, 1.0, 0.0], &mut buffer).unwrap();
    temp_ext(0.8, 0.5, 1.0).apply(&mut candidates).unwrap();
    assert!(candidates.iter().map(|candidate| candidate.p).eq([1.0, 0.0, 0.0]));
}

#[test]
fn a_chain_that_rules_everything_out_fails_once_and_recovers() {
    let vocab = test_vocab::with_words(&[]);
    for selector in [greedy(), dist(1), mirostat_v2(1, 5.0, 0.1), adaptive_p(0.5, 0.9, 1)] {
        let only_z = grammar(vocab.clone(), br#"root ::= "zqzq""#, b"root", None).unwrap();
        let mut chain = Chain::new(vec![top_k(1), only_z, selector]);
        let mut logits = vec![0.0; vocab.len()];
        logits[byte(b'a') as usize] = 1.0;
        assert!(chain.sample(&logits).unwrap_err().to_string().contains("ruled out"));
        logits[byte(b'z') as usize] = 2.0;
        assert_eq!(chain.sample(&logits), Ok(byte(b'z')));
    }
    assert!(Chain::new(vec![top_k(1)]).sample(&[1.0]).unwrap_err().to_string().contains("no token was selected"));
}
