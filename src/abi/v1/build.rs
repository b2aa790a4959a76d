//! Gives the library upstream's SONAME.

#[path = "../link.rs"]
mod link;

fn main() {
    link::as_libllama(1);
}
