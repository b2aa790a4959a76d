//! A context keeps working in the child of a `fork`, where its threads are gone.

#![cfg(unix)]
#![allow(unsafe_code)]

use hearth::{Batch, Context, ContextOptions, LoadOptions, Model, Offload, Source};
use std::path::Path;

#[test]
fn the_child_decodes_what_the_parent_does() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/llama.powerinfer.gguf");
    let model =
        Model::load(Source::Path(&path), LoadOptions { offload: Offload::CPU_ONLY, ..Default::default() }).unwrap();
    let options = ContextOptions { threads: 3, batch_threads: 3, oversubscribe: true, ..Default::default() };
    let mut context = Context::new(model, options).unwrap();
    let run = |context: &mut Context| {
        let mut batch = Batch::default();
        batch.push_run(&[1, 20, 30, 40], 0, 0);
        context.clear(false).unwrap();
        context.decode(&batch).ok().and_then(|()| context.logits(-1).ok().map(|logits| logits.to_vec()))
    };
    let expected = run(&mut context).unwrap();

    // SAFETY: the child only decodes, frees the context and exits; the alarm ends it if it hangs.
    let status = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            let same = run(&mut context) == Some(expected);
            drop(context);
            libc::_exit(i32::from(!same));
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        status
    };
    assert_eq!(status, 0);
    assert_eq!(run(&mut context), Some(expected));
}
