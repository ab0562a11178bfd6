// Drives the scripted model with Vercel's AI SDK, on Responses and Messages, and prints the results.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, apiKey] = process.argv.slice(2);
const providerOptions = {
  openai: { forceReasoning: true, reasoningSummary: "auto" },
  anthropic: { thinking: { type: "enabled", budgetTokens: 1024 } },
};
const get_weather = tool({
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => `21 degrees in ${city}`,
});

async function converse(model) {
  const options = { model, providerOptions, maxRetries: 0, maxOutputTokens: 500 };
  const hi = { role: "user", content: "Hi" };
  const first = await generateText({ ...options, messages: [hi] });
  const weather = { role: "user", content: "Weather in Paris?" };
  const second = streamText({
    ...options,
    messages: [hi, ...first.response.messages, weather],
    tools: { get_weather },
    stopWhen: stepCountIs(2),
  });
  const steps = await second.steps;
  return {
    reasoning: [first.reasoningText, steps[0].reasoningText],
    texts: [first.text, steps.at(-1).text],
    calls: steps[0].toolCalls.map((call) => call.input),
  };
}

const providers = [createOpenAI, createAnthropic].map((create) => create({ baseURL, apiKey }));
console.log(JSON.stringify(await Promise.all(providers.map((each) => converse(each("agent"))))));
