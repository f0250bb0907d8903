extends: quickstart
steps: 20
rollout.prompts: 8
workflow:
  roles:
    - name: solver
      prompt: "{{ prompt }}"
    - name: reviewer
      prompt: "{{ prompt }}\nSomeone answered: {{ solver }}\nWhat is the right answer?"
algorithm: dr_mas
eval.limit: 32
