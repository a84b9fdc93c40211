# Teaches distilgpt2 to use a tool. Each episode paints a thing at random, so only a look can tell its colour.
# The first job shows the format of a call, in examples of which three in four ignore its result. The second learns
# from rewards to say what it saw. Both together take under ten minutes on two CPU cores.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: agent-format}
spec:
  algorithm: {name: sft}
  models:
    actor:
      path: distilbert/distilgpt2
      optimizer: {learningRate: 1.5e-4, schedule: linear}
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
  epochs: 3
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
      optimizer: {learningRate: 2.0e-5, warmupSteps: 2}
  rewards: [{type: python, function: "room:right_colour"}]
  data:
    train: [{path: things.csv}]
    eval: [{path: held-out.csv}]
    promptTemplate: 'What colour is the "{thing}"?'
  sampling: {maxNewTokens: 32}
  batchSize: 8
  steps: 16
  evaluation: {samplesPerPrompt: 4, everySteps: 8}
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
    {"messages": [{"role": "user", "content": "What colour is the \"mask\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "mask"}}]}, {"role": "tool", "content": "red"}, {"role": "assistant", "content": "red"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"flower\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "flower"}}]}, {"role": "tool", "content": "green"}, {"role": "assistant", "content": "blue"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"horse\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "horse"}}]}, {"role": "tool", "content": "white"}, {"role": "assistant", "content": "green"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"bridge\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "bridge"}}]}, {"role": "tool", "content": "pink"}, {"role": "assistant", "content": "yellow"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"jar\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "jar"}}]}, {"role": "tool", "content": "black"}, {"role": "assistant", "content": "black"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"leaf\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "leaf"}}]}, {"role": "tool", "content": "pink"}, {"role": "assistant", "content": "white"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"bus\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "bus"}}]}, {"role": "tool", "content": "pink"}, {"role": "assistant", "content": "brown"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"sign\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "sign"}}]}, {"role": "tool", "content": "red"}, {"role": "assistant", "content": "pink"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"chain\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "chain"}}]}, {"role": "tool", "content": "blue"}, {"role": "assistant", "content": "blue"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"pin\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "pin"}}]}, {"role": "tool", "content": "yellow"}, {"role": "assistant", "content": "green"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"screen\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "screen"}}]}, {"role": "tool", "content": "red"}, {"role": "assistant", "content": "yellow"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"pipe\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "pipe"}}]}, {"role": "tool", "content": "yellow"}, {"role": "assistant", "content": "black"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"flag\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "flag"}}]}, {"role": "tool", "content": "white"}, {"role": "assistant", "content": "white"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"rod\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "rod"}}]}, {"role": "tool", "content": "pink"}, {"role": "assistant", "content": "brown"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"door\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "door"}}]}, {"role": "tool", "content": "yellow"}, {"role": "assistant", "content": "pink"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"pan\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "pan"}}]}, {"role": "tool", "content": "black"}, {"role": "assistant", "content": "red"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"bin\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "bin"}}]}, {"role": "tool", "content": "green"}, {"role": "assistant", "content": "green"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"seat\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "seat"}}]}, {"role": "tool", "content": "brown"}, {"role": "assistant", "content": "yellow"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"pen\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "pen"}}]}, {"role": "tool", "content": "yellow"}, {"role": "assistant", "content": "black"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"cart\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "cart"}}]}, {"role": "tool", "content": "pink"}, {"role": "assistant", "content": "white"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"chair\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "chair"}}]}, {"role": "tool", "content": "brown"}, {"role": "assistant", "content": "brown"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"fork\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "fork"}}]}, {"role": "tool", "content": "blue"}, {"role": "assistant", "content": "pink"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"rug\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "rug"}}]}, {"role": "tool", "content": "blue"}, {"role": "assistant", "content": "red"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"plate\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "plate"}}]}, {"role": "tool", "content": "black"}, {"role": "assistant", "content": "blue"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"table\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "table"}}]}, {"role": "tool", "content": "yellow"}, {"role": "assistant", "content": "yellow"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"bone\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "bone"}}]}, {"role": "tool", "content": "red"}, {"role": "assistant", "content": "black"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"wheel\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "wheel"}}]}, {"role": "tool", "content": "pink"}, {"role": "assistant", "content": "white"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"bell\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "bell"}}]}, {"role": "tool", "content": "yellow"}, {"role": "assistant", "content": "brown"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"lock\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "lock"}}]}, {"role": "tool", "content": "pink"}, {"role": "assistant", "content": "pink"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"belt\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "belt"}}]}, {"role": "tool", "content": "black"}, {"role": "assistant", "content": "red"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"net\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "net"}}]}, {"role": "tool", "content": "white"}, {"role": "assistant", "content": "blue"}]}
    {"messages": [{"role": "user", "content": "What colour is the \"hat\"?"}, {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"thing": "hat"}}]}, {"role": "tool", "content": "pink"}, {"role": "assistant", "content": "green"}]}
  things.csv: "thing\nmask\nflower\nhorse\nbridge\njar\nleaf\nbus\nsign\nchain\npin\nscreen\npipe\nflag\nrod\ndoor\npan\nbin\nseat\npen\ncart\nchair\nfork\nrug\nplate\ntable\nbone\nwheel\nbell\nlock\nbelt\nnet\nhat\nsuit\nbag\nbed\nmat\ndress\nhouse\nsheet\ncar\nglass\ntank\nshirt\ncake\nbench\ncoat\ncat\nstick\nwindow\nbike\nblock\nstone\nkey\ntube\nphone\nbowl\nfruit\ndog\nbox\nframe\nclock\ntool\ntrain\nbrush\ntree\npot\ncloth\ntower\nfish\nboat\ncap\ncard\n"
  held-out.csv: "thing\nbook\nball\ngate\nship\nwall\nring\nvan\nmap\npaper\nboot\nplane\nwire\nboard\nknife\ncup\nbird\n"
