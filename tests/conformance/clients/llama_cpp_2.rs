//! Continues a prompt through the llama-cpp-2 crate: greedily, and then by a grammar. Usage: PROGRAM MODEL

use std::error::Error;
use std::io::{Write, stdout};

use llama_cpp_2::context::params::LlamaContextParams;
use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_2::llama_batch::LlamaBatch;
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::model::params::LlamaModelParams;
use llama_cpp_2::sampling::LlamaSampler;

fn main() -> Result<(), Box<dyn Error>> {
    let backend = LlamaBackend::init()?;
    let path = std::env::args().nth(1).ok_or("name a model")?;
    let model = LlamaModel::load_from_file(&backend, path, &LlamaModelParams::default())?;
    let vocab = model.vocab();
    let penalties = LlamaSampler::penalties(model.n_vocab(), 64, 1.3, 0.0, 0.0);
    let grammar = LlamaSampler::grammar(&model, r#"root ::= " " [0-9]{4} ".""#, "root")?;
    for (prompt, first) in [("The capital of France is", penalties), ("The moon landing was in", grammar)] {
        let params = LlamaContextParams::default().with_n_threads(2).with_n_threads_batch(2).with_n_batch(96);
        let mut context = model.new_context(&backend, params)?;
        let mut sampler = LlamaSampler::chain_simple([first, LlamaSampler::greedy()]);
        let (mut batch, tokens) = (LlamaBatch::new(64, 1), vocab.tokenize(prompt.as_bytes(), true, false));
        batch.add_sequence(&tokens, 0, false)?;
        for position in tokens.len() as i32..32 {
            context.decode(&mut batch)?;
            let token = sampler.sample(&context, batch.n_tokens() - 1);
            if vocab.is_eog(token) {
                break;
            }
            stdout().write_all(&vocab.token_to_piece(token, false, None))?;
            batch.clear();
            batch.add(token, position, &[0], true)?;
        }
        println!("\nbatch {}, prompt {}", context.n_batch(), context.timings().n_p_eval());
    }
    Ok(())
}
