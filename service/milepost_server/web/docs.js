// Shows the API's description. The server's address is relative, so that it works behind a path prefix.
fetch("openapi.json")
  .then((answer) => answer.json())
  .then((spec) => {
    const servers = [{ url: new URL(".", location).href.replace(/\/$/, "") }];
    SwaggerUIBundle({ spec: { ...spec, servers }, dom_id: "#api", deepLinking: true });
  });
