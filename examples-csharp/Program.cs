// Continues a prompt through P/Invoke.
//
//     LD_LIBRARY_PATH=$PREFIX/lib dotnet run -- MODEL.gguf "The capital of France is" [MAX_TOKENS]
using System.Runtime.InteropServices;
using System.Text;
using static Llama;

if (args.Length < 2) return Fail("usage: Simple MODEL.gguf PROMPT [MAX_TOKENS]");
int maxTokens = args.Length > 2 ? int.Parse(args[2]) : 32;

llama_backend_init();
Console.Error.WriteLine(Marshal.PtrToStringUTF8(llama_print_system_info()));

nint model = llama_model_load_from_file(args[0], llama_model_default_params());
if (model == 0) return Fail("cannot load the model");
nint vocab = llama_model_get_vocab(model);

ContextParams options = llama_context_default_params();
options.NCtx = 1024;
nint context = llama_init_from_model(model, options);
if (context == 0) return Fail("cannot create a context");
nint batch = llama_batch_ext_init(context);
nint sampler = llama_sampler_init_greedy();

byte[] prompt = Encoding.UTF8.GetBytes(args[1]);
int[] tokens = new int[options.NCtx];
int count = llama_tokenize(vocab, prompt, prompt.Length, tokens, tokens.Length, true, true);
if (count <= 0) return Fail("the prompt is empty or too long");

// A token can end inside a UTF-8 character, so pieces go out as bytes.
using Stream output = Console.OpenStandardOutput();
byte[] piece = new byte[256];
for (int generated = 0, position = 0; generated < maxTokens; generated++)
{
    llama_batch_ext_clear(batch);
    for (int i = 0; i < count; i++, position++)
    {
        int index = llama_batch_ext_add_token(batch, 0, tokens[i]);
        llama_batch_ext_set_pos(batch, index, position);
        llama_batch_ext_set_output_logits(batch, index, i == count - 1);
    }
    if (llama_process(context, Decode, batch) != 0) return Fail("cannot decode");

    int token = llama_sampler_sample(sampler, context, -1);
    if (llama_vocab_is_eog(vocab, token)) break;
    output.Write(piece, 0, llama_token_to_piece(vocab, token, piece, piece.Length, 0, false));
    (tokens[0], count) = (token, 1);
}
output.WriteByte((byte)'\n');

llama_sampler_free(sampler);
llama_batch_ext_free(batch);
llama_free(context);
llama_model_free(model);
return 0;

static int Fail(string reason)
{
    Console.Error.WriteLine(reason);
    return 1;
}
