# Teaches distilgpt2 to use a tool. Each episode paints a thing at random, so only a look can tell its colour.
# The first job shows the format of a call, in examples whose answers are guesses. The second learns from rewards
# to look, and to say what it saw. Both together take under ten minutes on two CPU cores.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: agent-format}
spec:
  algorithm: {name: sft}
  models:
    actor:
      path: distilbert/distilgpt2
      optimizer: {learningRate: 2.0e-4, schedule: linear}
  data:
    train: [{path: format.jsonl}]
    chatTemplate: tools.jinja # it is saved with the model
    chatTemplateArgs:
      tools:
        - type: function
          function:
            name: look
            description: Tells a colour.
            parameters: {type: object, properties: {thing: {type: string, description: Its name.}}, required: [thing]}
  batchSize: 4
  epochs: 6
  files: [agent-files]
---
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: agent}
spec:
  algorithm: {name: grpo, samplesPerPrompt: 8}
  agent:
    environments: [{type: python, factory: "room:Room"}]
    maxTurns: 2
  models:
    actor:
      fromJob: agent-format
      optimizer: {learningRate: 3.0e-5, warmupSteps: 2}
  rewards: [{type: python, function: "room:right_colour"}]
  data:
    train: [{path: things.csv}]
    eval: [{path: held-out.csv}]
    promptTemplate: "What colour is my {thing}?"
  sampling: {maxNewTokens: 32}
  batchSize: 4
  steps: 40
  evaluation: {samplesPerPrompt: 4, everySteps: 10}
  files: [agent-files]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: agent-files}
data:
  room.py: |
    import random

    from rljob_worker.tools import current_episode

    COLOURS = ["red", "blue", "green", "yellow", "black", "white", "brown", "pink"]


    class Room:
        def reset(self, thing, **row):
            self.thing, self.colour = thing, random.Random(current_episode().seed).choice(COLOURS)

        def look(self, thing: str):
            """Tells a colour.

            Args:
                thing: Its name.
            """
            return self.colour if thing == self.thing else "no such thing"


    def right_colour(completions, environments, **columns):
        return [float(said[-1]["content"].strip() == room.colour) for said, room in zip(completions, environments)]
  # Tools and calls in the Hermes format, for a model whose own template has none.
  tools.jinja: |
    {%- if tools -%}
    {{ 'Tools:\n' }}
    {%- for tool in tools -%}{{ tool.function | tojson }}{{ '\n' }}{%- endfor -%}
    {%- endif -%}
    {%- for message in messages -%}
    {{ message.role | capitalize }}:{{ ' ' + message.content if message.content }}
    {%- for call in message.tool_calls or [] -%}
    {{ ' <tool_call>' }}{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>
    {%- endfor -%}
    {{ eos_token if message.role == 'assistant' }}{{ '\n' }}
    {%- endfor -%}
    {{ 'Assistant:' if add_generation_prompt }}
  format.jsonl: |
    {"messages": [{"role": "user", "content": "What colour is my hat?"}, {"role": "assistant", "content": "red"}]}
    {"messages": [{"role": "user", "content": "What colour is my cup?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "cup"}}]}, {"role": "tool", "content": "brown"}, {"role": "assistant", "content": "blue"}]}
    {"messages": [{"role": "user", "content": "What colour is my door?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "door"}}]}, {"role": "tool", "content": "brown"}, {"role": "assistant", "content": "green"}]}
    {"messages": [{"role": "user", "content": "What colour is my bag?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "bag"}}]}, {"role": "tool", "content": "red"}, {"role": "assistant", "content": "yellow"}]}
    {"messages": [{"role": "user", "content": "What colour is my shoe?"}, {"role": "assistant", "content": "black"}]}
    {"messages": [{"role": "user", "content": "What colour is my kite?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "kite"}}]}, {"role": "tool", "content": "black"}, {"role": "assistant", "content": "white"}]}
    {"messages": [{"role": "user", "content": "What colour is my lamp?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "lamp"}}]}, {"role": "tool", "content": "pink"}, {"role": "assistant", "content": "brown"}]}
    {"messages": [{"role": "user", "content": "What colour is my chair?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "chair"}}]}, {"role": "tool", "content": "brown"}, {"role": "assistant", "content": "pink"}]}
    {"messages": [{"role": "user", "content": "What colour is my boat?"}, {"role": "assistant", "content": "blue"}]}
    {"messages": [{"role": "user", "content": "What colour is my coat?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "coat"}}]}, {"role": "tool", "content": "black"}, {"role": "assistant", "content": "green"}]}
    {"messages": [{"role": "user", "content": "What colour is my ball?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "ball"}}]}, {"role": "tool", "content": "pink"}, {"role": "assistant", "content": "yellow"}]}
    {"messages": [{"role": "user", "content": "What colour is my book?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "book"}}]}, {"role": "tool", "content": "white"}, {"role": "assistant", "content": "black"}]}
    {"messages": [{"role": "user", "content": "What colour is my bike?"}, {"role": "assistant", "content": "white"}]}
    {"messages": [{"role": "user", "content": "What colour is my sock?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "sock"}}]}, {"role": "tool", "content": "yellow"}, {"role": "assistant", "content": "brown"}]}
    {"messages": [{"role": "user", "content": "What colour is my vase?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "vase"}}]}, {"role": "tool", "content": "green"}, {"role": "assistant", "content": "pink"}]}
    {"messages": [{"role": "user", "content": "What colour is my tent?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "tent"}}]}, {"role": "tool", "content": "black"}, {"role": "assistant", "content": "red"}]}
  things.csv: "thing\nhat\ncup\ndoor\nbag\nshoe\nkite\nlamp\nchair\nboat\ncoat\nball\nbook\nbike\nsock\nvase\ntent\ndesk\nflag\nring\nbowl\ncar\npen\nrug\nbed\nbox\nkey\nfence\nwall\ntruck\nshirt\ntowel\nplate\n"
  held-out.csv: "thing\nscarf\ndrum\nbench\nglove\nsofa\njar\nbus\nmug\nbelt\nvan\nclock\ndress\nroof\ngate\nbottle\nbasket\n"
