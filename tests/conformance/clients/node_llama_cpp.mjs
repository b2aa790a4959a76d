// Prints as JSON what node-llama-cpp makes of a model. Usage, from a folder where it is installed: node THIS MODEL
import {createRequire} from "node:module";

const binding = await import(createRequire(`${process.cwd()}/`).resolve("node-llama-cpp"));
const complaints = [];
const logger = (level, message) => complaints.push(message);
const llama = await binding.getLlama({gpu: false, build: "never", maxThreads: 2, logLevel: "warn", logger});
const model = await llama.loadModel({modelPath: process.argv[2]});
const context = await model.createContext({contextSize: 512, sequences: 2});
const session = new binding.LlamaChatSession({contextSequence: context.getSequence()});
const completion = new binding.LlamaCompletion({contextSequence: context.getSequence()});
const grammar = await llama.createGrammarForJsonSchema({type: "object", properties: {city: {enum: ["Paris", "Rome"]}}});
const words = await llama.createGrammar({grammar: 'root ::= "é"+ "!"'});
const insights = model.fileInsights;
const withArchitecture = async (architecture) => {
    const file = {...model.fileInfo, metadata: {general: {architecture}}};
    const other = await binding.GgufInsights.from(file, llama);
    return [other.isSupported, other.isHybrid, other.isRecurrent];
};

const results = {
    chat: await session.prompt("What is the capital of France?", {maxTokens: 16}),
    json: await session.prompt("And of Italy? Answer in JSON.", {grammar, maxTokens: 32}),
    completion: await completion.generateCompletion("Monday, Tuesday,", {maxTokens: 8, repeatPenalty: false}),
    texts: ["éé!", "éé", "e!", "é!!"].map((text) => words._testText(text)),
    badGrammar: await llama.createGrammar({grammar: "root ::= ("}).then(() => "accepted", (error) => error.message),
    architectures: await Promise.all(["llama", "qwen35", "lfm2", "no-such"].map(withArchitecture)),
};
const sizes = {
    model: (await insights.estimateModelResourceRequirementsV2({gpuLayers: 0})).cpuRam,
    context: (await insights.estimateContextResourceRequirementsV2({contextSize: 4096, modelGpuLayers: 0})).cpuRam,
};
await llama.dispose();
console.log(JSON.stringify({results, sizes, complaints}));
