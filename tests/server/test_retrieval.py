"""LangChain's retrieval chain, against one server with three real models."""

import pytest

from server.serving import Server

MODELS = {
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
ANSWERING = "The harbour ferry is painted yellow."
TEXTS = [
    "The harbour ferry leaves every hour.",
    "Taxes are due in April.",
    ANSWERING,
    "Tickets for the ferry are sold at the harbour.",
    "Pandas eat bamboo.",
    "Sourdough needs a day to rise.",
]


@pytest.mark.slow
def test_a_chain_embeds_reranks_and_answers(tmp_path, monkeypatch):
    for variable in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(variable, "false")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    from langchain_cohere import CohereRerank
    from langchain_core.output_parsers import StrOutputParser
    from langchain_core.prompts import ChatPromptTemplate
    from langchain_core.runnables import RunnablePassthrough
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    names = [f"--served-model-name={name}" for name in MODELS]
    with Server(tmp_path, None, *MODELS.values(), *names) as server:
        openai = {"base_url": f"{server.url}/v1", "api_key": "unused"}
        embedder = OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, **openai)
        retriever = InMemoryVectorStore.from_texts(TEXTS, embedder).as_retriever(
            search_kwargs={"k": 3}
        )
        reranker = CohereRerank(
            model="reranker", base_url=server.url, cohere_api_key="unused", top_n=1
        )
        chosen = []

        def find_context(question):
            found = retriever.invoke(question)
            assert all("ferry" in each.page_content for each in found)
            chosen.extend(x.page_content for x in reranker.compress_documents(found, question))
            return chosen[0]

        chain = (
            {"context": find_context, "question": RunnablePassthrough()}
            | ChatPromptTemplate.from_template("{context}\n\n{question}")
            | ChatOpenAI(model="chat", temperature=0, max_tokens=40, **openai)
            | StrOutputParser()
        )
        answer = "".join(chain.stream("What colour is the harbour ferry?"))
    assert (chosen, "yellow" in answer.lower()) == ([ANSWERING], True), answer
