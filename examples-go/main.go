// Continues a prompt through cgo.
//
//	PKG_CONFIG_PATH=$PREFIX/lib/pkgconfig go build -o simple .
//	LD_LIBRARY_PATH=$PREFIX/lib ./simple MODEL.gguf "The capital of France is"
package main

// #cgo pkg-config: llama
// #include <stdlib.h>
// #include <llama.h>
import "C"

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"unsafe"
)

func generate(path, prompt string, maxTokens int) error {
	cPath, cPrompt := C.CString(path), C.CString(prompt)
	defer C.free(unsafe.Pointer(cPath))
	defer C.free(unsafe.Pointer(cPrompt))

	model := C.llama_model_load_from_file(cPath, C.llama_model_default_params())
	if model == nil {
		return errors.New("cannot load the model")
	}
	defer C.llama_model_free(model)
	vocab := C.llama_model_get_vocab(model)

	context := C.llama_init_from_model(model, C.llama_context_default_params())
	if context == nil {
		return errors.New("cannot create a context")
	}
	defer C.llama_free(context)
	sampler := C.llama_sampler_init_greedy()
	defer C.llama_sampler_free(sampler)

	tokens := make([]C.llama_token, C.llama_n_ctx(context))
	count := C.llama_tokenize(vocab, cPrompt, C.int32_t(len(prompt)), &tokens[0], C.int32_t(len(tokens)), true, true)
	if count <= 0 {
		return errors.New("the prompt is empty or too long")
	}

	var piece [256]C.char
	for i := 0; i < maxTokens; i++ {
		if status := C.llama_decode(context, C.llama_batch_get_one(&tokens[0], count)); status != 0 {
			return fmt.Errorf("llama_decode returned %d", status)
		}
		token := C.llama_sampler_sample(sampler, context, -1)
		if C.llama_vocab_is_eog(vocab, token) {
			break
		}
		length := C.llama_token_to_piece(vocab, token, &piece[0], C.int32_t(len(piece)), 0, false)
		if length < 0 {
			return errors.New("cannot spell a token")
		}
		fmt.Print(C.GoStringN(&piece[0], C.int(length)))
		tokens[0], count = token, 1
	}
	fmt.Println()
	return nil
}

func main() {
	maxTokens := flag.Int("n", 32, "most tokens to generate")
	flag.Parse()
	if flag.NArg() != 2 {
		log.Fatal("usage: simple [-n MAX_TOKENS] MODEL.gguf PROMPT")
	}
	C.llama_backend_init()
	fmt.Fprintln(os.Stderr, C.GoString(C.llama_print_system_info()))
	if err := generate(flag.Arg(0), flag.Arg(1), *maxTokens); err != nil {
		log.Fatal(err)
	}
}
