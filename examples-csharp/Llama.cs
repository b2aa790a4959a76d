// The part of llama.h 1.0 that Program.cs uses, for 64-bit systems.
using System.Runtime.InteropServices;

static class Llama
{
    const string Library = "llama";
    const UnmanagedType CBool = UnmanagedType.U1;

    public const int Decode = 1;

    // Both are passed by value, so their sizes must be exact; only the fields in use are named.
    [StructLayout(LayoutKind.Explicit, Size = 80)]
    public struct ModelParams
    {
        [FieldOffset(0)] public nint Devices;
        [FieldOffset(16)] public int NGpuLayers;
    }

    [StructLayout(LayoutKind.Explicit, Size = 176)]
    public struct ContextParams
    {
        [FieldOffset(0)] public uint NCtx;
        [FieldOffset(28)] public int NThreads;
    }

    [DllImport(Library)] public static extern void llama_backend_init();
    [DllImport(Library)] public static extern nint llama_print_system_info();

    [DllImport(Library)] public static extern ModelParams llama_model_default_params();
    [DllImport(Library)] public static extern nint llama_model_load_from_file([MarshalAs(UnmanagedType.LPUTF8Str)] string path, ModelParams options);
    [DllImport(Library)] public static extern nint llama_model_get_vocab(nint model);
    [DllImport(Library)] public static extern void llama_model_free(nint model);

    [DllImport(Library)] public static extern ContextParams llama_context_default_params();
    [DllImport(Library)] public static extern nint llama_init_from_model(nint model, ContextParams options);
    [DllImport(Library)] public static extern int llama_process(nint context, int type, nint batch);
    [DllImport(Library)] public static extern void llama_free(nint context);

    [DllImport(Library)] public static extern nint llama_batch_ext_init(nint context);
    [DllImport(Library)] public static extern void llama_batch_ext_clear(nint batch);
    [DllImport(Library)] public static extern int llama_batch_ext_add_token(nint batch, int sequence, int token);
    [DllImport(Library)] [return: MarshalAs(CBool)] public static extern bool llama_batch_ext_set_pos(nint batch, int index, in int position);
    [DllImport(Library)] [return: MarshalAs(CBool)] public static extern bool llama_batch_ext_set_output_logits(nint batch, int index, [MarshalAs(CBool)] bool wanted);
    [DllImport(Library)] public static extern void llama_batch_ext_free(nint batch);

    [DllImport(Library)] public static extern int llama_tokenize(nint vocab, byte[] text, int length, [Out] int[] tokens, int capacity, [MarshalAs(CBool)] bool addSpecial, [MarshalAs(CBool)] bool parseSpecial);
    [DllImport(Library)] public static extern int llama_token_to_piece(nint vocab, int token, [Out] byte[] piece, int capacity, int strip, [MarshalAs(CBool)] bool special);
    [DllImport(Library)] [return: MarshalAs(CBool)] public static extern bool llama_vocab_is_eog(nint vocab, int token);

    [DllImport(Library)] public static extern nint llama_sampler_init_greedy();
    [DllImport(Library)] public static extern int llama_sampler_sample(nint sampler, nint context, int index);
    [DllImport(Library)] public static extern void llama_sampler_free(nint sampler);
}
