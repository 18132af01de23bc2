"""Stream an answer from `kvconn serve` or `kvconn proxy`, with the official client."""

import sys

import openai


def main(url: str, question: str) -> None:
    with openai.OpenAI(base_url=url, api_key="unused") as client:
        model = client.models.list().data[0].id
        messages = [{"role": "user", "content": question}]
        stream = client.chat.completions.create(
            model=model, messages=messages, max_tokens=24, stream=True
        )
        for chunk in stream:
            print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    question = " ".join(sys.argv[1:]) or "What is the capital of France?"
    main("http://127.0.0.1:8000/v1", question)
